"""Which spans enclose which, and the path from the root to any event."""

from bisect import bisect_right
from functools import cached_property
from itertools import chain

from pytest_gpumem.trace import Activity, MemoryLog, Span, Thread, Trace

ROOT = -1
# Real programs nest some tens deep. Deeper spans count as part of their ancestor, so walks stay short.
MAX_DEPTH = 256


def origin(trace: Trace) -> float:
    """The time of the trace's first event, from which reported times count."""
    firsts = (log.times[0] for log in trace.memory.values() if log.times)
    return min(
        chain(firsts, (work.start for work in trace.spans), (work.start for work in trace.activities)),
        default=0,
    )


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
        path = self._paths.get(span)
        if path is None:
            path = self._paths[span] = (*self.path(self.parents[span]), self.spans[span].name)
        return path

    def path_to_activity(self, activity: Activity) -> tuple[str, ...]:
        """Names from the outermost span, through the launch, to a kernel, copy or set."""
        launch = self._launches.get(activity.correlation)
        if launch is None:
            return (activity.name,)
        return (*self.path(self.at(launch.thread, launch.start)), launch.name, activity.name)

    @cached_property
    def _launches(self) -> dict[int | None, Span]:
        spans = self._trace.spans
        return {
            span.correlation: span for span in spans if span.kind == "launch" and span.correlation is not None
        }
