"""What every live back end offers."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Literal, NamedTuple

from pytest_gpumem.trace import Frame, Stack, Trace

DeviceKind = Literal["cuda", "cpu"]

MARKER = "gpumem marker "
"""Starts the names of the labels that we leave in the profiler's trace."""

_serials = itertools.count()


class Mark:
    """A moment in a recording."""

    __slots__ = ("positions", "serial")

    def __init__(self, positions: dict[str, int] | None = None) -> None:
        self.serial = next(_serials)
        self.positions = positions
        """How many events each device had logged. A back end may fill this in as late as `read`."""

    def on(self, device: str) -> int:
        return (self.positions or {}).get(device, 0)


@dataclass
class Stretch:
    begin: Mark
    end: Mark | None = None

    def on(self, device: str, length: int) -> range:
        """The events in it, in a log of `length` events."""
        if self.begin.positions is None:
            return range(0)
        if self.end is None or self.end.positions is None:
            return range(self.begin.on(device), length)
        return range(self.begin.on(device), self.end.on(device))


class Tally(NamedTuple):
    """The figures of a recording in which nothing survived and nothing older was freed."""

    peak: int
    allocations: int
    start: int
    reserved: int


@dataclass(frozen=True)
class Wishes:
    """What the first user of a recording asks of it."""

    is_users: Callable[[str], bool]
    """Whether a file is the user's own code."""
    every_site: bool = False
    """Figures depend on sites, so these may not give way in a long recording."""
    operators: bool = False
    device_activity: bool = False


class Recorder(ABC):
    """One recording. Everything that measures at the same time shares it, and tells its part by marks."""

    def __init__(self, trace: Trace, wishes: Wishes) -> None:
        self.trace = trace
        self.wishes = wishes
        self.users = 0
        self.has_scopes = False
        self.blind: str | None = None
        """Why there are no figures."""
        self.misses_frees = False
        self.workspaces: dict[str, set[int]] = {}
        self.collections: list[Stretch] = []
        """Garbage collections that found something."""
        self.excluded: list[Stretch] = []
        self.foreign: list[Stretch] = []
        self.profiler_exports: list[bytes] = []
        """Kineto traces with the operators, if those were wished for."""
        self._collecting_since: Mark | None = None

    @abstractmethod
    def mark(self) -> Mark: ...

    @abstractmethod
    def read(self) -> None:
        """Bring `trace`, `workspaces` and all marks up to now."""

    @abstractmethod
    def close(self) -> None: ...

    def first_mark(self) -> Mark:
        """The start of the recording, for the one who has just started it."""
        return self.mark()

    def mark_and_tally(self) -> tuple[Mark, dict[str, Tally] | None]:
        """Also exact figures of the whole recording so far, if they can be had without reading events."""
        return self.mark(), None

    @abstractmethod
    def stop_detail(self) -> None:
        """From here on only frees matter."""

    def note(self, text: str) -> None:
        if text not in self.trace.notes:
            self.trace.notes.append(text)

    def on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._collecting_since = self.mark()
        elif info["collected"] and self._collecting_since is not None:
            self.collections.append(Stretch(self._collecting_since, self.mark()))


def users_stack(frame: FrameType | None, is_users: Callable[[str], bool]) -> Stack:
    """The innermost frame in the user's code, with the function around it if it is a comprehension."""
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    stack = []
    while frame is not None:
        code = frame.f_code
        stack.append(Frame(code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name))
        frame = frame.f_back if code.co_name.endswith(("comp>", "genexpr>")) else None
    return tuple(stack)
