"""The text of a failure, which must read well alone."""

from collections.abc import Iterable, Mapping, Sequence
from textwrap import TextWrapper
from typing import NamedTuple

from pytest_gpumem.gate.budgets import parse_tolerance
from pytest_gpumem.gate.results import Problem, Result, Violation
from pytest_gpumem.measuring.measured import FIGURES, Blame, Holder
from pytest_gpumem.report.trace_text import printable
from pytest_gpumem.sizes import format_size

_SHOWN_SITES = 4
_BUDGETS = {"peak": "max_peak", "unreleased": "max_leak", "footprint": "fits"}
_WRAPPER = TextWrapper(79, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def failure_text(result: Result, findings: Sequence[Violation | Problem], command: str) -> str:
    """`command` is the one that records this test's baseline."""
    problems = [each for each in findings if isinstance(each, Problem)]
    violations = [each for each in findings if isinstance(each, Violation)]
    lines: list[str] = []
    explained = set()
    for violation in sorted(violations, key=lambda each: each.figure == "unreleased"):
        subject = violation.figure, violation.device, violation.region, violation.fixture
        if subject not in explained:  # over both budget and baseline
            explained.add(subject)
            lines += [*_headline(result, violation), ""]
            details = [line for text in violation.details for line in _WRAPPER.wrap(text)]
            lines += [*details, *[""] * bool(details), *_sites(result, violation), ""]
    if any(violation.figure == "unreleased" for violation in violations):
        lines += [line for holder in result.holders for line in _holder(holder)]
    for problem in problems:
        lines += f"gpumem: {problem_text(problem)}".split("\n")
    lines += _remarks(result)
    for figure, keyword in _BUDGETS.items():
        if needed := [each.actual for each in violations if each.baseline is None and each.figure == figure]:
            lines.append(f"If this is intended, raise the budget: {keyword}={max(needed)} or more")
    if any(violation.baseline is not None for violation in violations):
        lines.append(f"If this is intended, accept the new baseline: {command}")
    if any(problem.status == "no-baseline" for problem in problems):
        lines.append(f"Record one: {command}")
    return "\n".join(map(printable, lines))


def problem_text(problem: Problem) -> str:
    lines = [problem_headline(problem), *_largest(problem.sites), *problem.details]
    return "\n".join(map(printable, lines))


def problem_headline(problem: Problem) -> str:
    return problem.text if problem.place is None else f"{problem.text} See {problem.place}"


def _largest(sites: Sequence[Blame]) -> list[str]:
    return [line for site in sites[:_SHOWN_SITES] for line in _site(site, f"{format_size(site.size):>10}")]


def _headline(result: Result, violation: Violation) -> list[str]:
    what = violation.figure if violation.region is None else f"peak of region {violation.region!r}"
    what = what if violation.fixture is None else f"fixture {violation.fixture!r}: {what}"
    where = f" on {violation.device}" if len(result.devices) > 1 and violation.device else ""
    kind, reference = (
        ("budget", violation.limit) if violation.baseline is None else ("baseline", violation.baseline)
    )
    tolerance = f" ({result.budgets.card})" if violation.figure == "footprint" and result.budgets.card else ""
    if violation.baseline is not None:
        has_noise = violation.limit - reference > parse_tolerance(result.tolerance).allowance(reference)
        tolerance = f" (the baseline + {result.tolerance}{' + known noise' * has_noise})"
    return [
        f"gpumem: {what}{where} is {format_size(violation.actual)}, "
        f"{format_size(violation.actual - reference)} over the {kind} of {format_size(reference)}",
        f"{violation.actual:,} bytes on {violation.device or result.platform}; "
        f"the limit is {violation.limit:,}{tolerance}",
    ]


def _sites(result: Result, violation: Violation) -> list[str]:
    """Growth since the baseline, if its sites are those of this figure; else the largest."""
    baseline, changes = result.baseline, []
    if (
        baseline is not None
        and violation.figure in FIGURES
        and violation.region is None
        and violation.fixture is None
        and violation.actual == getattr(result, violation.figure)
    ):
        total = getattr(baseline, violation.figure)
        stored = baseline.peak_sites if violation.figure == "peak" else baseline.unreleased_sites
        # With several devices, the stored sites may be another's.
        if total is not None and (stored or not total) and violation.baseline in (None, total):
            changes = _grown_sites(violation.sites, stored, total)
    if not changes:
        return ["      size  site", *_largest(violation.sites)]
    lines = [f"{'before':>10}  {'now':>10}  {'change':>10}  site"]
    for growth in changes[:_SHOWN_SITES]:
        before = ("" if growth.exact else "<=") + format_size(growth.before)
        change = format_size(growth.change, signed=True)
        lines += _site(growth.site, f"{before:>10}  {format_size(growth.site.size):>10}  {change:>10}")
    return lines


class _SiteChange(NamedTuple):
    site: Blame
    before: int
    exact: bool
    """False when the baseline didn't list the site, and `before` is the most that it can have had."""

    @property
    def change(self) -> int:
        return self.site.size - self.before


def _grown_sites(now: Iterable[Blame], stored: Mapping[str, int], total: int) -> list[_SiteChange]:
    """Since a baseline of `total` bytes, most growth first."""
    unlisted = max(0, min([total - sum(stored.values()), *stored.values()]))
    changes = [
        _SiteChange(site, stored.get(site.site, unlisted), site.site in stored or not unlisted)
        for site in now
    ]
    return sorted((each for each in changes if each.change > 0), key=lambda each: -each.change)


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
            lines += _WRAPPER.wrap(f"{label}: {first}")
            lines += [f"    {line}" for line in verbatim]
    return lines
