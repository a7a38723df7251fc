"""What the terminal's table and the Markdown one both say."""

from collections import Counter

from pytest_gpumem.gate.results import Result, Run
from pytest_gpumem.sizes import format_size

HEADERS = ("test", "peak", "baseline", "change", "unreleased", "budget", "status")

_URGENCY = ("over-budget", "regressed", "unmeasured", "new", "improved", "ok")
_SHOWN_NOTES = 10


def needs_attention(result: Result) -> bool:
    return result.outcome == "failed" or result.status in _URGENCY[:3]


def shown_results(run: Run, top: int) -> tuple[list[Result], int]:
    """Failures first, then the `top` highest peaks (all for 0); and how many that leaves out."""
    results = sorted(run.tests, key=lambda result: (-(result.peak or 0), result.nodeid))
    urgent = sorted(
        filter(needs_attention, results), key=lambda r: (r.outcome != "failed", _URGENCY.index(r.status))
    )
    others = [result for result in results if not needs_attention(result)]
    shown = [result for result in others if _has_figures(result)][:top] if top else others
    return urgent + shown, len(others) - len(shown)


def _has_figures(result: Result) -> bool:
    return result.allocations != 0 or result.baseline is not None or result.budgets.max_peak is not None


def cells(result: Result) -> list[str]:
    """All but the test's name."""
    baseline, budget = result.baseline, result.budgets.max_peak
    return [
        format_size(result.peak),
        "-" if baseline is None else format_size(baseline.peak),
        "-" if baseline is None else _change(result.peak, baseline.peak),
        format_size(result.unreleased),
        "-" if budget is None else format_size(budget),
        result.status,
    ]


def _change(peak: int | None, baseline: int) -> str:
    if peak is None:
        return "?"
    if peak == baseline:
        return "0%"
    if peak >= 1000 * baseline:
        return ">999x"
    if peak >= 10 * baseline:
        return f"{peak / baseline:.0f}x"
    percent = 100 * (peak - baseline) / baseline
    return f"{percent:+.1f}%" if abs(percent) < 9.95 else f"{percent:+.0f}%"


def notes(run: Run) -> list[str]:
    """Each of the tests' notes once, then the run's own."""
    tests_by_note: dict[str, list[str]] = {}
    for result in sorted(run.tests, key=lambda result: not needs_attention(result)):
        for note in result.notes:
            tests_by_note.setdefault(note.partition("\n")[0], []).append(result.name)
    lines = [
        f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {note}"
        for note, names in list(tests_by_note.items())[:_SHOWN_NOTES]
    ]
    if len(tests_by_note) > _SHOWN_NOTES:
        lines.append(f"{len(tests_by_note) - _SHOWN_NOTES} more notes are in the report of --gpumem-json.")
    return lines + run.notes


def conclusion(run: Run, next_step: str | None = None) -> str:
    """The counts, the device, and what to do next."""
    counts: Counter[str] = Counter(result.status for result in run.tests)
    counted = ", ".join(f"{counts[status]} {status}" for status in _URGENCY if counts[status])
    if next_step is None:
        if counts["over-budget"]:
            next_step = "use less, or raise the budget"
        elif counts["regressed"] or counts["improved"]:
            next_step = "accept with --gpumem-update"
        elif counts["new"]:
            next_step = "record with --gpumem-update"
        else:
            next_step = (
                "see the notes"
                if counts["unmeasured"]
                else "nothing to do"
                if counted
                else "check the selection"
            )
    return f"{counted or 'no test was measured'} on {run.device or run.platform}; {next_step}"
