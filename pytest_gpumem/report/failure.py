"""The text of a failure, which must read well alone."""

import textwrap
from collections.abc import Sequence

from pytest_gpumem.gate.blame import growth_by_site
from pytest_gpumem.gate.results import Blame, Holder, Result, Violation
from pytest_gpumem.report.trace_text import printable
from pytest_gpumem.sizes import format_size

_SHOWN_SITES = 4
_WIDTH = 79


def failure_text(result: Result, violations: Sequence[Violation], command: str) -> str:
    """For violations of one figure. `command` is the one that records this test's baseline."""
    lines: list[str] = []
    explained = set()
    for violation in violations:
        if (violation.device, violation.region) not in explained:  # over both budget and baseline
            explained.add((violation.device, violation.region))
            lines += [*_headline(result, violation), "", *_sites(result, violation), ""]
    if violations[0].figure == "unreleased":
        lines += [line for holder in result.holders for line in _holder(holder)]
    lines += _remarks(result)
    if any(violation.baseline is None for violation in violations):
        keyword = "max_peak" if violations[0].figure == "peak" else "max_leak"
        needed = max(violation.actual for violation in violations if violation.baseline is None)
        lines.append(f"If this is intended, raise the budget: {keyword}={needed} or more")
    if any(violation.baseline is not None for violation in violations):
        lines.append(f"If this is intended, accept the new baseline: {command}")
    return "\n".join(map(printable, lines))


def objection_text(result: Result, objection: str, command: str) -> str:
    remedy = [f"Record one: {command}"] if result.status == "new" else []
    return "\n".join(map(printable, [f"gpumem: {objection}", *_remarks(result), *remedy]))


def out_of_memory_text(
    device: str,
    request: int,
    own: Sequence[Blame],
    own_size: int,
    before: int,
    left_by: Sequence[tuple[int, str]],
) -> str:
    lines = [
        f"A request for {format_size(request)} on {device} failed. The body held {format_size(own_size)}:"
    ]
    lines += [line for site in own[:_SHOWN_SITES] for line in _site(site, format_size(site.size).rjust(10))]
    lines.append(f"Fixtures, imports and earlier tests held {format_size(before)} when the body began.")
    lines += [f"{format_size(size):>10}  left unreleased by {nodeid}" for size, nodeid in left_by]
    return "\n".join(map(printable, lines))


def _headline(result: Result, violation: Violation) -> list[str]:
    what = violation.figure if violation.region is None else f"peak of region {violation.region!r}"
    where = f" on {violation.device}" if len(result.devices) > 1 else ""
    kind, reference = (
        ("budget", violation.limit) if violation.baseline is None else ("baseline", violation.baseline)
    )
    tolerance = "" if violation.baseline is None else f" (the baseline + {result.tolerance})"
    return [
        f"gpumem: {what}{where} is {format_size(violation.actual)}, "
        f"{format_size(violation.actual - reference)} over the {kind} of {format_size(reference)}",
        f"{violation.actual:,} bytes on {violation.device or result.platform}; "
        f"the limit is {violation.limit:,}{tolerance}",
    ]


def _sites(result: Result, violation: Violation) -> list[str]:
    """Growth since the baseline, if its sites are those of this figure; else the largest."""
    baseline, growths = result.baseline, []
    if (
        baseline is not None
        and violation.region is None
        and violation.actual == getattr(result, violation.figure)
    ):
        total = getattr(baseline, violation.figure)
        stored = baseline.peak_sites if violation.figure == "peak" else baseline.unreleased_sites
        if total is not None and (stored or not total):
            growths = growth_by_site(violation.sites, stored, total)
    if not growths:
        largest = violation.sites[:_SHOWN_SITES]
        return [
            "      size  site",
            *(line for site in largest for line in _site(site, f"{format_size(site.size):>10}")),
        ]
    lines = [f"{'before':>10}  {'now':>10}  {'change':>10}  site"]
    for growth in growths[:_SHOWN_SITES]:
        before = ("" if growth.exact else "<=") + format_size(growth.before)
        change = format_size(growth.change, signed=True)
        lines += _site(growth.site, f"{before:>10}  {format_size(growth.site.size):>10}  {change:>10}")
    return lines


def _site(site: Blame, figures: str) -> list[str]:
    lines = [f"{figures}  {site.site}"]
    for at in site.lines:
        lines.append(f"{'':12}{site.path}:{at.line}: {format_size(at.size)}")
        if at.source:
            lines.append(f"{'':16}{at.source}")
    return lines


def _holder(holder: Holder) -> list[str]:
    blocks = "" if holder.count == 1 else f" in {holder.count:,} allocations"
    like = "as" if holder.count == 1 else "such as"
    tensor = "" if holder.tensor is None else f", {like} {holder.tensor}"
    held = (
        f"held by {holder.path}"
        if holder.path
        else "no holder was found: C++ code or a running thread may keep it"
    )
    return [f"{format_size(holder.size)}{blocks} from {holder.site}{tensor}", f"    {held}", ""]


def _remarks(result: Result) -> list[str]:
    lines = []
    for label, texts in (("Note", result.notes), ("Hint", result.hints)):
        for text in texts:
            first, *verbatim = text.split("\n")
            lines += textwrap.wrap(
                f"{label}: {first}",
                _WIDTH,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
            lines += [f"    {line}" for line in verbatim]
    return lines
