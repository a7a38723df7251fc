"""What `check` prints: each budget beside its figure."""

from typing import Any

from pytest_gpumem.analysis.gated_devices import HOST_ONLY_NOTE, in_order
from pytest_gpumem.report.trace_summary import breakdown_text, summarise
from pytest_gpumem.report.trace_text import page, printable, table
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import Trace

_HEADLINES = {
    "ok": "PASSED: {} is within its budget.",
    "over-budget": "FAILED: {} is over its budget.",
    "unmeasured": "FAILED: {} has an unknown figure, which can't pass a budget.",
}


def judge(trace: Trace, devices: list[str], limits: dict[str, int]) -> dict[str, Any]:
    """The trace's summary with a verdict. Each limit applies to each device."""
    verdict = summarise(trace, devices, explained=[])
    checks = [
        {"figure": figure, "limit": limit, "actual": verdict["devices"][device][figure], "device": device}
        for device in devices
        for figure, limit in limits.items()
    ]
    violations = [check for check in checks if (check["actual"] or 0) > check["limit"]]
    if violations:
        over = {(check["device"], check["figure"]) for check in violations}
        found = summarise(trace, devices, in_order({device for device, _ in over}))["breakdowns"]
        verdict["breakdowns"] = [
            part for part in found if (part["device"], part["part"]) in over or part["part"] == "allocated"
        ]
    if HOST_ONLY_NOTE in verdict["notes"] and not devices:
        verdict["notes"].append(
            f"To check the host's memory instead, add --device={in_order(trace.memory)[0]}."
        )
    is_known = checks and all(check["actual"] is not None for check in checks)
    status = "over-budget" if violations else "ok" if is_known else "unmeasured"
    return {**verdict, "status": status, "checks": checks, "violations": violations}


def verdict_text(verdict: dict[str, Any], title: str, top: int | None) -> str:
    rows = [
        [
            f"{check['device']} {check['figure']}",
            format_size(check["actual"]),
            format_size(check["limit"]),
            _result(check),
        ]
        for check in verdict["checks"]
    ]
    sections = [
        _HEADLINES[verdict["status"]].format(printable(title)),
        table(["figure", "actual", "limit", "result"], rows) if rows else "",
        *(breakdown_text(found, top) for found in verdict["breakdowns"]),
    ]
    return page(sections, verdict["notes"])


def _result(check: dict[str, Any]) -> str:
    if check["actual"] is None:
        return "unknown"
    excess = check["actual"] - check["limit"]
    return f"over by {format_size(excess)}" if excess > 0 else "ok"
