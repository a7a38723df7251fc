"""Follow the line of the user's code that this thread is on. The CPU profiler's stacks get it wrong."""

from collections.abc import Callable
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import FrameType
from typing import Any

from pytest_gpumem import stdlib
from pytest_gpumem.capture.bindings import hide_from_compiler
from pytest_gpumem.capture.compiling import is_compiling
from pytest_gpumem.capture.recorder import runs_library, users_stack
from pytest_gpumem.trace import Stack

_MOST_LIBRARY_MOVES = 20_000


class LineFollower:
    """Calls `on_move` with each new stack, and whether the innermost line of the user's code changed.

    Following all of a dependency would be slow, so only its modules are, and what the user calls in it.
    """

    def __init__(self, is_users: Callable[[str], bool], on_move: Callable[[Stack, bool], None]) -> None:
        self._is_users = is_users
        self._on_move = on_move
        self._stack: Stack = ()
        self._users_part: Stack = ()
        self._library_moves = 0
        self._following = True
        self.each_line = True
        """Whether a move within one function counts."""
        frame: FrameType | None = stdlib.get_frame()
        self._move(frame)
        if stdlib.get_trace() is None:
            while frame is not None:
                if is_users(frame.f_code.co_filename):
                    frame.f_trace = self._on_line
                frame = frame.f_back
            stdlib.set_trace(self._on_call)
        elif stdlib.get_profile() is None:
            # Coverage or a debugger has the lines. Calls still give the function, and nearly always the line.
            stdlib.set_profile(self._on_any_call)
        else:
            self._move(None)

    def stop(self) -> None:
        self._following = False
        if stdlib.get_trace() == self._on_call:
            stdlib.set_trace(None)
        if stdlib.get_profile() == self._on_any_call:
            stdlib.set_profile(None)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self._following:  # a fixture found this in place during its set-up, and has put it back
            self.stop()
        if not self._following or not (self._is_users(frame.f_code.co_filename) or self._is_wanted(frame)):
            return None
        if frame.f_lasti > 0 and frame.f_code.co_flags & _RESUMABLE:  # it goes on in the middle of a line
            self._move(frame)
        return self._on_line

    def _is_wanted(self, frame: FrameType) -> bool:
        if self._library_moves >= _MOST_LIBRARY_MOVES or not runs_library(frame) or is_compiling():
            return False
        name, names, caller = frame.f_code.co_name, frame.f_globals, frame.f_back
        # A look at `self` would copy the locals, and keep them alive. A lazy import runs many an `__init__`.
        if name == "forward" or (name == "__init__" and ("nn" in names or "torch" in names)):
            return True
        return caller is not None and self._is_users(caller.f_code.co_filename)

    def _is_followed(self, frame: FrameType) -> bool:
        return self._library_moves < _MOST_LIBRARY_MOVES and bool(frame.f_trace == self._on_line)

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        self._move(frame.f_back if event == "return" else frame)
        return self._on_line if self._following else None

    def _on_any_call(self, frame: FrameType, event: str, argument: object) -> None:
        if self._is_users(frame.f_code.co_filename):
            self._move(frame.f_back if event == "return" else frame)
        elif event == "call" and frame.f_back and self._is_users(frame.f_back.f_code.co_filename):
            self._move(frame.f_back)

    def _move(self, frame: FrameType | None) -> None:
        stack = users_stack(frame, self._is_users, self._is_followed)
        if stack == self._stack or not self._following:
            return
        if self.each_line or [f[::2] for f in stack] != [f[::2] for f in self._stack]:
            users_part = stack
            while users_part and not self._is_users(users_part[0].file):
                users_part = users_part[1:]
            moved = users_part != self._users_part
            self._library_moves += not moved
            self._stack, self._users_part = stack, users_part
            self._on_move(stack, moved)


_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR

hide_from_compiler(
    LineFollower._on_call,
    LineFollower._on_line,
    LineFollower._on_any_call,
    LineFollower._move,
    LineFollower._is_wanted,
    LineFollower._is_followed,
)
