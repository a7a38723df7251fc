"""Lay work out in the lanes of a Chrome trace, where slices must nest."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_gpumem.trace import Activity, Span, Thread

# Old traces have whole microseconds, so spans that really nest or follow can cross by one.
_ROUNDING_NS = 1000
_MAX_OVERFLOW_LANES = 64


@dataclass(slots=True)
class Lane:
    pid: int
    tid: int
    name: str


@dataclass(slots=True)
class Slice:
    """Times are whole nanoseconds from the trace's start, as Perfetto keeps them."""

    work: Span | Activity
    lane: Lane
    start: int
    end: int
    operator: "Slice | None" = None
    """The innermost operator around it."""


@dataclass
class Lanes:
    zero: float
    lanes: dict[tuple[int, Thread, int], Lane] = field(default_factory=dict)

    def nanoseconds(self, time: float) -> int:
        return round((time - self.zero) * 1000)

    def lane(self, pid: int, noun: str, thread: Thread, overflow: int = 0) -> Lane:
        """Threads are renumbered, since Perfetto takes only 32 bits, and keep their own id in the name."""
        key = pid, thread, overflow
        if key not in self.lanes:
            name = f"{noun} {thread}" + (f" (overlap {overflow})" if overflow else "")
            self.lanes[key] = Lane(pid, len(self.lanes) + 1, name)
        return self.lanes[key]

    def place(self, pid: int, noun: str, work: Iterable[tuple[Thread, Span | Activity]]) -> list[Slice]:
        """Perfetto drops a slice that crosses another, so such a one gets a lane beside its thread's."""
        by_thread: defaultdict[Thread, list[Span | Activity]] = defaultdict(list)
        for thread, item in work:
            by_thread[thread].append(item)
        slices = []
        for thread, items in by_thread.items():
            stacks: defaultdict[int, list[Slice]] = defaultdict(list)
            main = self.lane(pid, noun, thread)
            for item in sorted(items, key=lambda item: (item.start, -item.end, item.kind == "launch")):
                placed, overflow = (
                    Slice(item, main, self.nanoseconds(item.start), self.nanoseconds(item.end)),
                    0,
                )
                while not _fit(stacks[overflow], placed) and overflow < _MAX_OVERFLOW_LANES:
                    overflow += 1
                    placed.lane = self.lane(pid, noun, thread, overflow)
                slices.append(placed)
        return slices


def _fit(running: list[Slice], new: Slice) -> bool:
    """Put a slice on top of a lane's running ones, unless it crosses one by more than rounding."""
    while running and running[-1].end <= new.start:
        running.pop()
    if running and isinstance(new.work, Activity):
        return False
    while running and running[-1].end < new.end:
        inside, outside = running[-1].end - new.start, new.end - running[-1].end
        if min(inside, outside) > _ROUNDING_NS:
            return False
        if inside < outside:
            running.pop().end = new.start
        else:
            new.end = running[-1].end
    if running:
        new.operator = running[-1] if running[-1].work.kind == "operator" else running[-1].operator
    running.append(new)
    return True
