"""What `check` prints: each budget beside its figure."""

from typing import Any

from pytest_gpumem.analysis.gated_devices import in_order
from pytest_gpumem.gate.checks import Verdict
from pytest_gpumem.report.trace_summary import breakdown_text, summarise
from pytest_gpumem.report.trace_text import page, printable, table
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import Trace

_HEADLINES = {
    "ok": "PASSED: {} is within its budget.",
    "out-of-memory": "FAILED: {} ran out of memory.",
    "over-budget": "FAILED: {} is over its budget.",
    "unmeasured": "FAILED: {} has an unknown figure, which can't pass a budget.",
}


def check_summary(
    trace: Trace, devices: list[str], limits: dict[str, int], verdict: Verdict
) -> dict[str, Any]:
    """The trace's summary with its verdict."""
    over = {(each.device or "", each.figure) for each in verdict.violations}
    summary = summarise(trace, devices, in_order({device for device, _ in over}))
    summary["breakdowns"] = [
        part
        for part in summary["breakdowns"]
        if (part["device"], part["part"]) in over or part["part"] == "allocated"
    ]
    checks = [
        {"figure": figure, "limit": limit, "actual": summary["devices"][device][figure], "device": device}
        for device in devices
        for figure, limit in limits.items()
    ]
    if trace.memory and not devices:
        summary["notes"].append(
            f"To check the host's memory instead, add --device={in_order(trace.memory)[0]}."
        )
    return {
        **summary,
        # An unknown figure that has no budget is no concern of this command's.
        "status": verdict.status if verdict.violations or verdict.problems else "ok",
        "checks": checks,
        "violations": [check for check in checks if (check["device"], check["figure"]) in over],
        "out_of_memory": [
            {"text": each.text, "place": each.place}
            for each in verdict.problems
            if each.status == "out-of-memory"
        ],
    }


def check_text(summary: dict[str, Any], title: str, top: int | None) -> str:
    rows = [
        [
            f"{check['device']} {check['figure']}",
            format_size(check["actual"]),
            format_size(check["limit"]),
            _result(check),
        ]
        for check in summary["checks"]
    ]
    sections = [
        _HEADLINES[summary["status"]].format(printable(title)),
        *(
            printable(
                f"{each['text']} It came from {each['place'] or 'a line that the trace does not name'}."
            )
            for each in summary["out_of_memory"]
        ),
        table(["figure", "actual", "limit", "result"], rows) if rows else "",
        *(breakdown_text(found, top) for found in summary["breakdowns"]),
    ]
    return page(sections, summary["notes"])


def _result(check: dict[str, Any]) -> str:
    if check["actual"] is None:
        return "unknown"
    excess = check["actual"] - check["limit"]
    return f"over by {format_size(excess)}" if excess > 0 else "ok"
