"""What `show`, `diff` and `check` print. Each is made as data for `--json`, and its text from that."""

from collections.abc import Iterator
from typing import Any

from msgspec import convert, structs, to_builtins

from pytest_gpumem.analysis.breakdown import Grouping, break_down, change, changes, groupings, parts
from pytest_gpumem.analysis.calltree import gpu_time
from pytest_gpumem.analysis.figures import Figures, in_order, trace_notes
from pytest_gpumem.analysis.makeup import Makeup, advice_lines, kinds_text
from pytest_gpumem.analysis.profile import profile_log
from pytest_gpumem.analysis.sites import SiteFinder
from pytest_gpumem.gate.checks import Verdict
from pytest_gpumem.gate.results import Result
from pytest_gpumem.measuring.blame import explain_segments
from pytest_gpumem.measuring.recorded import functions_in, makeup_in
from pytest_gpumem.report.failure import violation_lines
from pytest_gpumem.report.trace_text import format_count, page, printable, section, table, top_rows
from pytest_gpumem.sizes import format_size
from pytest_gpumem.trace import Trace

FORMAT = 1

_PART_TITLES = {"peak": "at the peak", "unreleased": "unreleased", "allocated": "allocated in all"}
_SIZES = ["peak", "unreleased", "earlier_freed", "start", "device_peak", "reserved"]
_COUNTS = ["allocations", "unreleased_count", "earlier_freed_count"]
_HEADLINES = {
    "ok": "PASSED: {} is within its budget.",
    "out-of-memory": "FAILED: {} ran out of memory.",
    "over-budget": "FAILED: {} is over its budget.",
    "regressed": "FAILED: {} needs more than the trace that it is compared with.",
    "unmeasured": "FAILED: {} has an unknown figure, which can't pass a budget.",
}


def summarise(trace: Trace, devices: list[str], explained: list[str]) -> dict[str, Any]:
    """The figures of `devices`, with a breakdown of those that are also in `explained`."""
    profiles = {device: profile_log(trace.memory[device]) for device in devices}
    breakdowns = [
        {"device": device, "part": part, "by": by, "rows": shares}
        for device in explained
        for by in groupings(trace, device)
        for part, shares in break_down(trace, profiles[device], by, parts(profiles[device])).items()
    ]
    functions = functions_in([profiles[device] for device in explained])
    return {
        "format": FORMAT,
        "source": trace.source,
        "devices": {device: structs.asdict(profile.figures) for device, profile in profiles.items()},
        "gpu_time_us": {
            name: None if us is None else round(us, 3) for name, us in gpu_time(trace)._asdict().items()
        },
        "breakdowns": breakdowns,
        "makeup": {
            device: to_builtins(makeup) for device in explained if (makeup := makeup_in(profiles[device]))
        },
        "functions": functions and functions.figures(),
        "reserved": [
            {"device": device, **to_builtins(found)}
            for device in explained
            if (found := explain_segments(profiles[device], SiteFinder())) and found.sites
        ],
        "notes": trace_notes(trace),
    }


def summary_text(summary: dict[str, Any], title: str, top: int | None) -> str:
    names = ["peak", "unreleased", "unreleased_count", "allocations", *_SIZES[2:]]
    devices = summary["devices"] or {"(none)": structs.asdict(Figures())}
    rows = (
        [device, *(_figure(name, figures[name]) for name in names)] for device, figures in devices.items()
    )
    headers = ["blocks" if name == "unreleased_count" else name for name in names]
    sections = [section(f"{title} ({summary['source']})", table(["device", *headers], rows))]
    sections += _makeup_texts(summary)
    sections += (_breakdown_text(found, top) for found in summary["breakdowns"])
    sections.append(_functions_text(summary["functions"] or {}, top))
    sections += (_reserved_text(found, top) for found in summary["reserved"])
    if (times := summary["gpu_time_us"])["busy"] is not None:
        busy, memory, idle = (f"{times[name] / 1000:,.3f} ms" for name in ("busy", "memory", "idle"))
        sections.append(f"GPU time: busy {busy}, of which copies and sets {memory}; idle {idle}")
    return page(sections, summary["notes"])


def _makeup_texts(summary: dict[str, Any]) -> Iterator[str]:
    for device, plain in summary["makeup"].items():
        makeup = convert(plain, Makeup)
        if any(makeup.kinds.values()):
            lines = [kinds_text(makeup), *advice_lines(makeup.advice)]
            yield section(f"{device}: at the peak, by kind", "\n".join(lines))


def _functions_text(functions: dict[str, dict[str, int]], top: int | None) -> str:
    largest = sorted(functions.items(), key=lambda each: -each[1]["peak"])
    rows = [[name, *map(format_size, figures.values())] for name, figures in largest]
    return top_rows(
        "each function, with what it calls", ["function", "peak", "allocated", "per_step"], rows, top
    )


def _reserved_text(found: dict[str, Any], top: int | None) -> str:
    rows = [
        [_with_lines(site["site"], [at["line"] for at in site["lines"]]), format_size(site["size"])]
        for site in found["sites"]
    ]
    title = f"{found['device']}: reserved, as from an empty cache, by the site that asked"
    return "\n".join([top_rows(title, ["site", "size"], rows, top), *found["explanation"]])


def _breakdown_text(found: dict[str, Any], top: int | None) -> str:
    cells = [
        [_with_lines(row["name"], row["lines"]), format_size(row["size"]), format_count(row["count"])]
        for row in found["rows"]
    ]
    return top_rows(_title(found["device"], found), [found["by"], "size", "blocks"], cells, top)


def compare(old: Trace, new: Trace, pairs: list[tuple[str, str]], by: Grouping | None) -> dict[str, Any]:
    notes = [f"{side}: {note}" for side, trace in (("old", old), ("new", new)) for note in trace_notes(trace)]
    if old.source != new.source:
        notes.append("The formats differ. Snapshots count requested bytes, and profilers the larger blocks.")
    devices = [_compare_device(old, new, was, now, by, notes) for was, now in pairs]
    return {"format": FORMAT, "devices": devices, "notes": notes}


def _compare_device(
    old: Trace, new: Trace, was: str, now: str, only: Grouping | None, notes: list[str]
) -> dict[str, Any]:
    before, after = profile_log(old.memory[was]), profile_log(new.memory[now])
    figures = {
        name: change(getattr(before.figures, name), getattr(after.figures, name)) for name in _SIZES + _COUNTS
    }
    shared = [by for by in groupings(old, was) if by in groupings(new, now) and only in (None, by)]
    if not shared:
        notes.append(
            f"{now}: the traces don't both name {f'{only}s' if only else 'sites or operators'}. "
            'Record both with with_stack=True (profiler) or stacks="all" (snapshot).'
        )
    wanted, breakdowns = parts(before, after), []
    for by in shared:
        old_shares, new_shares = break_down(old, before, by, wanted), break_down(new, after, by, wanted)
        for part in wanted:
            breakdowns.append({"part": part, "by": by, "rows": changes(old_shares[part], new_shares[part])})
    return {"old": was, "new": now, "figures": figures, "breakdowns": breakdowns}


def comparison_text(comparison: dict[str, Any], top: int | None) -> str:
    sections, headers = [], ["old", "new", "change"]
    for device in comparison["devices"]:
        label = device["new"] if device["old"] == device["new"] else f"{device['old']} -> {device['new']}"
        rows = ([name, *_old_new_change(name, values)] for name, values in device["figures"].items())
        sections.append(table([label, *headers], rows))
        for found in device["breakdowns"]:
            cells = [[row["name"], *_old_new_change("peak", row)] for row in found["rows"]]
            sections.append(top_rows(_title(label, found), [found["by"], *headers], cells, top))
    return page(sections, comparison["notes"])


def _title(device: str, breakdown: dict[str, Any]) -> str:
    return f"{device}: {_PART_TITLES[breakdown['part']]}, by {breakdown['by']}"


def _old_new_change(figure: str, values: dict[str, Any]) -> list[str]:
    growth = values["change"]
    sign = "+" if growth is not None and growth > 0 else ""
    return [_figure(figure, values["old"]), _figure(figure, values["new"]), sign + _figure(figure, growth)]


def _figure(name: str, value: int | None) -> str:
    return format_count(value) if name in _COUNTS else format_size(value)


def _with_lines(name: str, lines: list[int]) -> str:
    listed = ", ".join(map(str, lines[:3])) + (", ..." if len(lines) > 3 else "")
    return f"{name} (line{'s' if len(lines) > 1 else ''} {listed})" if lines else name


def check_summary(
    trace: Trace, devices: list[str], limits: dict[str, int], verdict: Verdict
) -> dict[str, Any]:
    """The trace's summary with its verdict."""
    over = {(each.device or "", each.figure) for each in verdict.violations if each.baseline is None}
    row = Result(nodeid="", path=None, name="", status=verdict.status)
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
        host = in_order(trace.memory)[0]
        summary["notes"].append(f"To check the host's memory instead, add --device={host}.")
    return {
        **summary,
        # An unknown figure that has no budget is no concern of this command's.
        "status": verdict.status if verdict.violations or verdict.problems else "ok",
        "checks": checks,
        "violations": [check for check in checks if (check["device"], check["figure"]) in over],
        "regressions": [
            {**to_builtins(each), "text": "\n".join(violation_lines(row, each)).removeprefix("gpumem: ")}
            for each in verdict.violations
            if each.baseline is not None
        ],
        "out_of_memory": [
            {"text": each.text, "place": each.place}
            for each in verdict.problems
            if each.status == "out-of-memory"
        ],
    }


def check_text(summary: dict[str, Any], title: str, top: int | None) -> str:
    sections = [_HEADLINES[summary["status"]].format(printable(title))]
    for each in summary["out_of_memory"]:
        place = each["place"] or "a line that the trace does not name"
        sections.append(printable(f"{each['text']} It came from {place}."))
    if summary["checks"]:
        sections.append(table(["figure", "actual", "limit", "result"], map(_check_row, summary["checks"])))
    sections += _makeup_texts(summary)
    sections += (_breakdown_text(found, top) for found in summary["breakdowns"])
    sections += ("\n".join(map(printable, each["text"].split("\n"))) for each in summary["regressions"])
    return page(sections, summary["notes"])


def _check_row(check: dict[str, Any]) -> list[str]:
    actual, limit = check["actual"], check["limit"]
    if actual is None:
        result = "unknown"
    else:
        result = f"over by {format_size(actual - limit)}" if actual > limit else "ok"
    return [f"{check['device']} {check['figure']}", format_size(actual), format_size(limit), result]
