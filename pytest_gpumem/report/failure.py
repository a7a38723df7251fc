"""The text of a failure, which must read well alone."""

from collections.abc import Sequence
from textwrap import TextWrapper

from pytest_gpumem.errors import first_few
from pytest_gpumem.gate.budgets import parse_tolerance
from pytest_gpumem.gate.results import Problem, Result, Violation
from pytest_gpumem.gate.violations import cause_of
from pytest_gpumem.measuring.measured import OF_A_FUNCTION, Blame, Holder
from pytest_gpumem.report.causes import excess_of, own_causes, where
from pytest_gpumem.report.trace_text import printable
from pytest_gpumem.sizes import format_size

_SHOWN_SITES = 4
_SHOWN_LINES = 3
_SHOWN_OTHERS = 7
_NOTABLE = 100
"""A site or a line is left out if the largest is this many times as large."""
_BUDGETS = {"peak": "max_peak", "unreleased": "max_leak", "footprint": "fits"}
_FIGURES = {
    "total_peak": "total peak",
    "compiler_kept": "what the compiler keeps",
    "function_peak": "peak of {}",
    "allocated": "what {} allocates in all",
    "per_step": "what {} keeps with each pass of a loop",
}
_WRAPPER = TextWrapper(79, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def failure_text(result: Result, findings: Sequence[Violation | Problem], command: str | None) -> str:
    """`command` is the one that records this test's baseline, if baselines are files."""
    problems = [each for each in findings if isinstance(each, Problem)]
    violations = [each for each in findings if isinstance(each, Violation)]
    lines: list[str] = []
    for first, *others in _alike(result, violations):
        lines += [*violation_lines(result, first), ""]
        if others:
            sizes = [f"{_owner(each)} ({format_size(each.actual)})" for each in others]
            lines += [*_WRAPPER.wrap(f"Likewise in {first_few(sizes, _SHOWN_OTHERS)}."), ""]
    if any(violation.figure == "unreleased" for violation in violations):
        lines += [line for holder in result.holders for line in _holder(holder)]
    for problem in problems:
        lines += f"gpumem: {problem_text(problem)}".split("\n")
    lines += _remarks(result)
    for figure, keyword in _BUDGETS.items():
        if needed := [each.actual for each in violations if each.baseline is None and each.figure == figure]:
            lines.append(f"If this is intended, raise the budget: {keyword}={max(needed)} or more")
    if any(violation.baseline is not None for violation in violations):
        remedy = (
            f"accept the new baseline: {command}" if command else "give it a tolerance, or pass --gpumem-warn"
        )
        lines.append(f"If this is intended, {remedy}")
    if command and any(problem.status == "no-baseline" for problem in problems):
        lines.append(f"Record one: {command}")
    return "\n".join(map(printable, lines))


def short_failure_text(result: Result, violations: list[Violation], earlier_test: str) -> str:
    """For a test whose cause was explained for an earlier one."""
    cause, violation = own_causes(violations)[0]
    why = f": it grew{where(cause)}" if cause.has_grown else where(cause)
    return printable(f"{_headline(result, violation)[0]}{why}, as in {earlier_test}")


def violation_lines(result: Result, violation: Violation) -> list[str]:
    details = [line for text in violation.details for line in _WRAPPER.wrap(text) or [""]]
    return [*_headline(result, violation), "", *([*details, ""] if details else []), *_sites(violation)]


def subject_of(result: Result, violation: Violation) -> str:
    what = _FIGURES.get(violation.figure, violation.figure).format(violation.function)
    if violation.region is not None:
        what = f"{what} of region {violation.region!r}"
    if violation.fixture is not None and violation.figure != "total_peak":
        what = f"fixture {violation.fixture!r}: {what}"
    if violation.process is not None:
        what = f"{violation.process}: {what}"
    row = result.fixtures.get(violation.fixture or "", result)
    devices = row.processes.get(violation.process or "", row).devices
    is_on_one = len(devices) > 1 and violation.device and violation.figure not in OF_A_FUNCTION
    return f"{what} on {violation.device}" if is_on_one else what


def _alike(result: Result, violations: list[Violation]) -> list[list[Violation]]:
    """Parts that fail for one cause go together. One that is over both budget and baseline is shown once."""
    subjects: dict[str, Violation] = {}
    for each in sorted(violations, key=lambda each: each.figure == "unreleased"):
        subjects.setdefault(subject_of(result, each), each)
    alike: dict[object, list[Violation]] = {}
    for subject, each in subjects.items():
        cause = cause_of(each)
        is_shared = each.process or (cause.has_grown and each.baseline is not None)
        key = (each.figure, each.process and each.key.own, cause.name) if is_shared else subject
        alike.setdefault(key, []).append(each)
    return [sorted(group, key=lambda each: -excess_of(each)) for group in alike.values()]


def _owner(violation: Violation) -> str:
    if violation.process or violation.region is None:
        return violation.process or f"the test, on {violation.device}"
    return f"region {violation.region!r}"


def problem_text(problem: Problem) -> str:
    lines = [problem_headline(problem), *_largest(problem.sites), *problem.details]
    return "\n".join(map(printable, lines))


def problem_headline(problem: Problem) -> str:
    return problem.text if problem.place is None else f"{problem.text} See {problem.place}"


def _largest(sites: Sequence[Blame]) -> list[str]:
    return [line for site in sites[:_SHOWN_SITES] for line in _site(site, f"{format_size(site.size):>10}")]


def _headline(result: Result, violation: Violation) -> list[str]:
    if violation.baseline is None:
        kind, reference = "budget", violation.limit
        basis = f" ({result.budgets.card})" if violation.figure == "footprint" and result.budgets.card else ""
    else:
        kind, reference = "baseline", violation.baseline
        has_noise = violation.limit - reference > parse_tolerance(result.tolerance).allowance(reference)
        basis = f" (the baseline + {result.tolerance}{' + known noise' if has_noise else ''})"
        basis = "" if violation.figure in OF_A_FUNCTION else basis
    return [
        f"gpumem: {subject_of(result, violation)} is {format_size(violation.actual)}, "
        f"{format_size(violation.actual - reference)} over the {kind} of {format_size(reference)}",
        f"{violation.actual:,} bytes on {violation.device or result.platform}; "
        f"the limit is {violation.limit:,}{basis}",
    ]


def _sites(violation: Violation) -> list[str]:
    """Growth since the baseline, if that is known; else the largest."""
    grown = [site for site in violation.sites if site.before is not None and site.size > site.before]
    most = max((site.size - (site.before or 0) for site in grown), default=0)
    grown = [site for site in grown if _NOTABLE * (site.size - (site.before or 0)) >= most]
    if not grown:
        return ["      size  site", *_largest(violation.sites)] if violation.sites else []
    lines = [f"{'before':>10}  {'now':>10}  {'change':>10}  site", *_compared(grown)]
    # What an earlier phase now keeps alive shows as growth of the later one, which has become the peak.
    shrunk = [site for site in violation.sites if site.size < (site.before or 0) and not site.before_is_bound]
    is_large = sum(site.size for site in shrunk) >= excess_of(violation)
    if violation.figure == "peak" and is_large and any(at.before == 0 for at in grown[0].lines):
        lines += ["", "The peak comes at another moment now. These may be kept for longer than they were:"]
        lines += _compared(sorted(shrunk, key=lambda site: -site.size))
    return lines


def _compared(sites: list[Blame]) -> list[str]:
    lines = []
    for site in sites[:_SHOWN_SITES]:
        before = format_size(site.before)
        before = f"<={before}" if site.before_is_bound else before
        change = format_size(site.size - (site.before or 0), signed=True)
        lines += _site(site, f"{before:>10}  {format_size(site.size):>10}  {change:>10}")
    return lines


def _site(site: Blame, figures: str) -> list[str]:
    lines = [f"{figures}  {site.site}"]
    grown = [at for at in site.lines if at.before is not None and at.size > at.before]
    sizes = [(at, at.size - (at.before or 0)) for at in grown] or [(at, at.size) for at in site.lines]
    notable = [at for at, size in sizes if all(_NOTABLE * size >= other for _, other in sizes)]
    for at in notable[:_SHOWN_LINES]:
        was = f", up from {format_size(at.before)}" if grown and at.before and len(site.lines) > 1 else ""
        lines.append(f"{'':12}{site.path}:{at.line}: {format_size(at.size)}{was}")
        if at.source:
            lines.append(f"{'':16}{at.source}")
    for inner in site.inside:
        line = f", line {inner.lines[0].line}" if inner.lines else ""
        lines.append(f"{'':12}of which {format_size(inner.size)} in {inner.site}{line}")
    return lines


def _holder(holder: Holder) -> list[str]:
    blocks = "" if holder.count == 1 else f" in {holder.count:,} allocations"
    like = "as" if holder.count == 1 else "such as"
    tensor = "" if holder.tensor is None else f", {like} {holder.tensor}"
    unknown = "no holder was found: C++ code or a running thread may keep it"
    held = f"held by {holder.path}" if holder.path else unknown
    return [f"{format_size(holder.size)}{blocks} from {holder.site}{tensor}", f"    {held}", ""]


def _remarks(result: Result) -> list[str]:
    lines = []
    for label, texts in (("Note", result.notes), ("Hint", result.hints)):
        for text in texts:
            first, *verbatim = text.split("\n")
            lines += _WRAPPER.wrap(f"{label}: {first}")
            lines += [f"    {line}" for line in verbatim]
    return lines
