"""Which spans enclose which: the call behind each memory event and kernel, and how long the GPUs worked."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import chain, groupby
from typing import NamedTuple

from pytest_gpumem.trace import Activity, MemoryLog, Span, Thread, Trace

ROOT = -1
# Real programs nest some tens deep. Deeper spans count as part of their ancestor, so walks stay short.
MAX_DEPTH = 256
# Operators with this prefix are torch's malloc, so the operator that called them says more.
_MALLOC = "aten::empty"


def origin(trace: Trace) -> float:
    """The time of the trace's first event, from which reported times count."""
    firsts = (log.times[0] for log in trace.memory.values() if log.times)
    starts = (work.start for works in (trace.spans, trace.activities) for work in works)
    return min(chain(firsts, starts), default=0)


class CallTree:
    """A trace's modules, annotations and operators, named by their index in `spans`.

    A span covers its start and not its end. Launches are leaves, and not in `spans`.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.spans: list[Span] = []
        self.parents: list[int] = []
        self._steps: dict[Thread, tuple[list[float], list[int]]] = {}
        self._paths: dict[int, tuple[str, ...]] = {ROOT: ()}
        by_thread: dict[Thread, list[Span]] = {}
        for span in trace.spans:
            if span.kind != "launch":
                by_thread.setdefault(span.thread, []).append(span)
        for thread, spans in by_thread.items():
            spans.sort(key=lambda span: (span.start, -span.end))
            self._steps[thread] = self._nest(spans)

    def _nest(self, spans: list[Span]) -> tuple[list[float], list[int]]:
        """Add one thread's spans. Returns when its innermost span changes, and to what."""
        times: list[float] = []
        innermost, running, ends = [ROOT], [ROOT], [float("inf")]
        for span in spans:
            start, end = span.start, span.end
            # Rounded times let spans cross: one that lies mostly outside another follows it.
            while len(running) > 1 and (ends[-1] <= start or ends[-1] - start < end - ends[-1]):
                running.pop()
                times.append(min(ends.pop(), start))
                innermost.append(running[-1])
            if end > start and len(running) <= MAX_DEPTH:
                self.parents.append(running[-1])
                running.append(len(self.spans))
                self.spans.append(span)
                ends.append(min(end, ends[-1]))
                times.append(start)
                innermost.append(running[-1])
        times.extend(reversed(ends[1:]))
        innermost.extend(reversed(running[:-1]))
        return times, innermost

    def at(self, thread: Thread, time: float) -> int:
        """The innermost span that a thread was in, or ROOT."""
        steps = self._steps.get(thread)
        return ROOT if steps is None else steps[1][bisect_right(steps[0], time)]

    def locate(self, log: MemoryLog) -> list[int]:
        """The innermost span around each memory event."""
        if log.times is None or not self._steps:
            return [ROOT] * len(log.sizes)
        if log.threads is not None:
            return list(map(self.at, log.threads, log.times))
        # With no thread on record, the span that began last is the likeliest cause.
        threads = [thread for thread, (times, _) in self._steps.items() if times]
        if len(threads) == 1:
            return [self.at(threads[0], time) for time in log.times]
        return self._latest_running(log)

    def _latest_running(self, log: MemoryLog) -> list[int]:
        spans, found = self.spans, []
        waiting = sorted(range(len(spans)), key=lambda index: (spans[index].start, index), reverse=True)
        running: list[int] = []
        for time in log.times or ():
            while waiting and spans[waiting[-1]].start <= time:
                running.append(waiting.pop())
            while running and spans[running[-1]].end <= time:
                running.pop()
            found.append(running[-1] if running else ROOT)
        return found

    def path(self, span: int) -> tuple[str, ...]:
        """Names from the outermost span down to this one: module, operator, inner operator."""
        if span not in self._paths:
            self._paths[span] = (*self.path(self.parents[span]), self.spans[span].name)
        return self._paths[span]

    def path_to_activity(self, activity: Activity) -> tuple[str, ...]:
        """Names from the outermost span, through the launch, to a kernel, copy or set."""
        launch = self._launches.get(activity.correlation)
        if launch is None:
            return (activity.name,)
        return (*self.path(self.at(launch.thread, launch.start)), launch.name, activity.name)

    @cached_property
    def _launches(self) -> dict[int | None, Span]:
        launches = (span for span in self._trace.spans if span.kind == "launch")
        return {span.correlation: span for span in launches if span.correlation is not None}


@dataclass(slots=True, eq=False)
class Call:
    """One call of an operator."""

    names: tuple[str, ...]
    """Those of its callers, outermost first, and then its own."""
    caller: "Call | None"
    returned: int
    """How many memory events had happened when it returned."""

    def still_running(self, event: int) -> "Call":
        """The innermost of this call and its callers that had not returned by an event."""
        call = self
        while call.caller and call.returned <= event:
            call = call.caller
        return call


NO_CALL = Call((), None, 0)
"""What is outside every operator. It is the caller of the outermost ones, and alone has no caller."""


class SpanCalls:
    """Calls found by thread and time. A call is an operator's span."""

    def __init__(self, tree: CallTree, log: MemoryLog) -> None:
        self._tree, self._times = tree, log.times or ()
        self._innermost = tree.locate(log)
        self._calls = {ROOT: NO_CALL}
        self._label = cache(partial(_label, tree))

    @cached_property
    def of_event(self) -> list[Call]:
        return list(map(self._call_around, self._innermost))

    def _call_around(self, index: int) -> Call:
        if index not in self._calls:
            span, call = self._tree.spans[index], self._call_around(self._tree.parents[index])
            if span.kind == "operator" and (call is NO_CALL or not span.name.startswith(_MALLOC)):
                call = Call((*call.names, span.name), call, bisect_left(self._times, span.end))
            self._calls[index] = call
        return self._calls[index]

    def path(self, event: int) -> tuple[str, ...]:
        return self._tree.path(self._innermost[event])

    def label(self, event: int) -> str | None:
        return self._label(self._innermost[event])


def _label(tree: CallTree, index: int) -> str | None:
    """The innermost operator around a span, as torch-tb-profiler names it: `aten::linear (aten::empty)`."""
    spans, parents = tree.spans, tree.parents
    while index != ROOT and spans[index].kind != "operator":
        index = parents[index]
    if index == ROOT:
        return None
    name = spans[index].name
    if not name.startswith(_MALLOC):
        return name
    while index != ROOT and (spans[index].name == name or _is_users_annotation(spans[index])):
        index = parents[index]
    return name if index == ROOT else f"{spans[index].name} ({name})"


def _is_users_annotation(span: Span) -> bool:
    return span.kind == "annotation" and not span.name.startswith("ProfilerStep#")


class NamedCalls:
    """Calls of a source that names each event's operator. They don't nest.

    A call is the span of that name around the event, or else an unbroken run of events with that name.
    """

    def __init__(self, spans: list[Span], log: MemoryLog) -> None:
        self._operators, self._times = log.operators or (), log.times
        self._spans: dict[str, list[tuple[float, float]]] = {}
        for span in sorted(spans, key=lambda span: span.start):
            self._spans.setdefault(span.name, []).append((span.start, span.end))
        self.of_event: list[Call] = []
        calls: dict[tuple[str, object], Call] = {}
        for (name, interval), run in groupby(map(self._name_and_interval, range(len(self._operators)))):
            count, position, call = sum(1 for _ in run), len(self.of_event), NO_CALL
            if name is not None:
                returned = bisect_right(self._times or (), interval[1]) if interval else position + count
                call = calls.setdefault((name, interval or position), Call((name,), NO_CALL, returned))
            self.of_event += [call] * count

    def _name_and_interval(self, event: int) -> tuple[str | None, tuple[float, float] | None]:
        name = self._operators[event] or None
        if name is None or name not in self._spans or self._times is None:
            return name, None
        # TensorFlow lists a free under the node that allocated, long after that returned.
        intervals = self._spans[name]
        return name, intervals[max(bisect_right(intervals, (self._times[event], float("inf"))) - 1, 0)]

    def path(self, event: int) -> tuple[str, ...]:
        name = self.label(event)
        return () if name is None else (name,)

    def label(self, event: int) -> str | None:
        return self._operators[event] or None


Calls = SpanCalls | NamedCalls


class GpuTime(NamedTuple):
    """Microseconds. All are None when the trace has no device activity: unknown, not 0."""

    busy: float | None = None
    """Some kernel, copy or set was running."""
    memory: float | None = None
    """Some copy or set was running. It is part of `busy`."""
    idle: float | None = None
    """Nothing was running, between a device's first work and its last."""


def gpu_time(trace: Trace) -> GpuTime:
    """Merged on each device, and then summed."""
    devices = gpu_time_by_device(trace).values()
    return GpuTime(*map(sum, zip(*devices, strict=True)))


def gpu_time_by_device(trace: Trace) -> dict[str, GpuTime]:
    by_device: dict[str, list[Activity]] = {}
    for activity in trace.activities:
        by_device.setdefault(activity.device, []).append(activity)
    times = {}
    for device, activities in by_device.items():
        busy, idle = _covered_and_gaps(activities)
        memory, _ = _covered_and_gaps(work for work in activities if work.kind != "kernel")
        times[device] = GpuTime(busy, memory, idle)
    return times


def durations_by_path(trace: Trace) -> dict[tuple[str, tuple[str, ...]], list[float]]:
    """Of each device's kernels, copies and sets, by the path of calls that ends in them."""
    durations: dict[tuple[str, tuple[str, ...]], list[float]] = {}
    if trace.activities:
        tree = CallTree(trace)
        for work in trace.activities:
            durations.setdefault((work.device, tree.path_to_activity(work)), []).append(work.end - work.start)
    return durations


def _covered_and_gaps(activities: Iterable[Activity]) -> tuple[float, float]:
    intervals = sorted((work.start, work.end) for work in activities)
    covered = gaps = 0.0
    reached = intervals[0][0] if intervals else 0.0
    for start, end in intervals:
        if start > reached:
            gaps += start - reached
            reached = start
        if end > reached:
            covered += end - reached
            reached = end
    return covered, gaps
