"""Which call of which operator made each memory event."""

from bisect import bisect_left, bisect_right
from itertools import groupby

from pytest_gpumem.analysis.calltree import ROOT, CallTree
from pytest_gpumem.trace import MemoryLog, Span

# These are torch's malloc: the operator that called them says more.
_MALLOC = "aten::empty"


class SpanCalls:
    """Calls found by thread and time. A call is an operator's span, and ROOT is no call."""

    def __init__(self, tree: CallTree, log: MemoryLog) -> None:
        self._tree, self._times = tree, log.times or ()
        self._innermost = tree.locate(log)
        # The extra last item answers for ROOT, which is -1.
        self._operator = [ROOT] * (len(tree.spans) + 1)
        self._owner = self._operator.copy()
        for index, (span, parent) in enumerate(zip(tree.spans, tree.parents, strict=True)):
            is_operator, outer = span.kind == "operator", self._owner[parent]
            self._operator[index] = index if is_operator else self._operator[parent]
            is_own_call = is_operator and (outer == ROOT or not span.name.startswith(_MALLOC))
            self._owner[index] = index if is_own_call else outer
        self.of_event = [self._owner[span] for span in self._innermost]

    def name(self, call: int) -> str:
        return self._tree.spans[call].name

    def caller(self, call: int) -> int:
        return self._owner[self._tree.parents[call]]

    def returned(self, call: int) -> int:
        """How many memory events had happened when the call returned."""
        return bisect_left(self._times, self._tree.spans[call].end)

    def path(self, event: int) -> tuple[str, ...]:
        return self._tree.path(self._innermost[event])

    def label(self, event: int) -> str | None:
        """The innermost operator, as torch-tb-profiler names it: `aten::linear (aten::empty)`."""
        spans, parents = self._tree.spans, self._tree.parents
        index = self._operator[self._innermost[event]]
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
        self.of_event: list[int] = []
        self._names: list[str] = []
        self._returned: list[int] = []
        calls: dict[tuple[str, object], int] = {}
        for (name, interval), run in groupby(map(self._name_and_interval, range(len(self._operators)))):
            count, position = sum(1 for _ in run), len(self.of_event)
            if name is None:
                self.of_event += [ROOT] * count
                continue
            call = calls.setdefault((name, interval or position), len(calls))
            if call == len(self._names):
                self._names.append(name)
                ended = bisect_right(self._times or (), interval[1]) if interval else position + count
                self._returned.append(ended)
            self.of_event += [call] * count

    def _name_and_interval(self, event: int) -> tuple[str | None, tuple[float, float] | None]:
        name = self._operators[event] or None
        if name is None or name not in self._spans or self._times is None:
            return name, None
        # TensorFlow lists a free under the node that allocated, long after that returned.
        intervals = self._spans[name]
        return name, intervals[max(bisect_right(intervals, (self._times[event], float("inf"))) - 1, 0)]

    def name(self, call: int) -> str:
        return self._names[call]

    def caller(self, call: int) -> int:
        return ROOT

    def returned(self, call: int) -> int:
        return self._returned[call]

    def path(self, event: int) -> tuple[str, ...]:
        name = self.label(event)
        return () if name is None else (name,)

    def label(self, event: int) -> str | None:
        return self._operators[event] or None


Calls = SpanCalls | NamedCalls
