"""Follow the line of the user's code that this thread is on. The CPU profiler's stacks get it wrong.

From Python 3.12, `sys.monitoring` reports on chosen code alone. Before that, a tracer sees every call.
"""

import sys
from collections.abc import Callable
from functools import cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from opcode import opmap
from types import CodeType, FrameType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from pytest_gpumem import stdlib
from pytest_gpumem.capture.bindings import hide_from_compiler
from pytest_gpumem.capture.compiling import is_compiling
from pytest_gpumem.capture.recorder import users_stack
from pytest_gpumem.trace import Frame, Stack, is_in_library

_MOST_LIBRARY_MOVES = 20_000
_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_UNCLAIMED_TOOLS = (3, 4)

# Instructions that run no other code, as in a call's argument on a line of its own.
_INERT = frozenset(
    number
    for name, number in opmap.items()
    if name.startswith(("LOAD_FAST", "STORE_FAST", "RETURN_", "JUMP_FORWARD", "JUMP_BACKWARD", "POP_JUMP_"))
    and not name.endswith(("_TRUE", "_FALSE"))
) | {
    opmap[name]
    for name in (
        "LOAD_CONST",
        "LOAD_GLOBAL",
        "LOAD_DEREF",
        "BUILD_LIST",
        "BUILD_TUPLE",
        "IS_OP",
        "NOP",
        "CACHE",
        "PUSH_NULL",
        "POP_TOP",
        "EXTENDED_ARG",
    )
    if name in opmap
}

_monitoring: Any = SimpleNamespace(**vars(getattr(sys, "monitoring", SimpleNamespace())))
_new_tuple = tuple.__new__

OnMove = Callable[[Stack, bool], None]
"""Takes each new stack, and whether the innermost line of the user's code changed."""


class LineFollower:
    """Following all of a dependency would be slow, so only its modules are, and what the user calls in it."""

    def __init__(self, is_users: Callable[[str], bool], on_move: OnMove) -> None:
        self._is_users, self._users_files = is_users, _answers_of(is_users)
        self._on_move = on_move
        self._stack: Stack = ()
        self._users_part: Stack = ()
        self._library_moves = 0
        self._following = True
        self.each_line = True
        """Whether a move within one function counts."""

    def stop(self) -> None:
        self._following = False

    def _is_followed(self, frame: FrameType) -> bool:
        """Of a dependency's frame."""
        raise NotImplementedError

    def _move(self, frame: FrameType | None) -> None:
        code = frame and frame.f_code
        stack: Stack
        users_part: Stack
        if frame and code and self._users_files[code.co_filename] and code.co_name[-1:] != ">":
            where = code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name
            stack = users_part = (_new_tuple(Frame, where),)  # what `users_stack` would give, sooner
        else:
            stack = users_part = users_stack(frame, self._users_files.__getitem__, self._is_followed)
            while users_part and not self._users_files[users_part[0].file]:
                users_part = users_part[1:]
        if stack == self._stack or not self._following:
            return
        if self.each_line or [f[::2] for f in stack] != [f[::2] for f in self._stack]:
            moved = users_part != self._users_part
            self._library_moves += not moved
            self._stack, self._users_part = stack, users_part
            self._on_move(stack, moved)


def _is_a_modules(frame: FrameType) -> bool:
    """A look at `self` would copy the locals, and keep them alive. A lazy import runs many an `__init__`."""
    name, names = frame.f_code.co_name, frame.f_globals
    return name == "forward" or (name == "__init__" and ("nn" in names or "torch" in names))


def _inert_lines(code: CodeType) -> frozenset[int | None]:
    """Those that can't allocate. Each move costs about 15 microseconds in the profiler."""
    known = _known_inert.get(id(code))
    if known is None:
        instructions, spans = code.co_code, list(code.co_lines())
        active = {line for start, end, line in spans if not _INERT.issuperset(instructions[start:end:2])}
        known = _known_inert[id(code)] = code, frozenset(line for *_, line in spans) - active
    return known[1]


_known_inert: dict[int, tuple[CodeType, frozenset[int | None]]] = {}


class _Answers(dict[str, bool]):
    """A cache that takes no call to read."""

    def __init__(self, ask: Callable[[str], bool]) -> None:
        self._ask = ask

    def __missing__(self, file: str) -> bool:
        return self.setdefault(file, self._ask(file))


_answers_of = cache(_Answers)
_library_files = _Answers(is_in_library)


class _Tracer(LineFollower):
    def __init__(self, is_users: Callable[[str], bool], on_move: OnMove) -> None:
        super().__init__(is_users, on_move)
        self._line_tracer = self._on_line
        frame: FrameType | None = stdlib.get_frame()
        self._move(frame)
        if stdlib.get_trace() is None:
            while frame is not None:
                if is_users(frame.f_code.co_filename):
                    frame.f_trace = self._line_tracer
                frame = frame.f_back
            stdlib.set_trace(self._on_call)
        elif stdlib.get_profile() is None:
            # Coverage or a debugger has the lines. Calls still give the function, and nearly always the line.
            stdlib.set_profile(self._on_any_call)
        else:
            self._move(None)

    def stop(self) -> None:
        super().stop()
        if stdlib.get_trace() == self._on_call:
            stdlib.set_trace(None)
        if stdlib.get_profile() == self._on_any_call:
            stdlib.set_profile(None)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self._following:  # a fixture found this in place during its set-up, and has put it back
            return self.stop()
        code = frame.f_code
        if not self._users_files[code.co_filename]:
            if self._library_moves >= _MOST_LIBRARY_MOVES or not _library_files[code.co_filename]:
                return None
            caller = frame.f_back
            is_called = caller is not None and self._users_files[caller.f_code.co_filename]
            if not (is_called or _is_a_modules(frame)) or is_compiling():
                return None
        if code.co_flags & _RESUMABLE and frame.f_lasti > 0:  # it goes on in the middle of a line
            self._move(frame)
        return self._line_tracer

    def _is_followed(self, frame: FrameType) -> bool:
        return self._library_moves < _MOST_LIBRARY_MOVES and frame.f_trace is self._line_tracer

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "return":
            self._move(frame.f_back)
        elif frame.f_lineno not in _inert_lines(frame.f_code):
            self._move(frame)
        return self._line_tracer if self._following else None

    def _on_any_call(self, frame: FrameType, event: str, argument: object) -> None:
        if self._users_files[frame.f_code.co_filename]:
            self._move(frame.f_back if event == "return" else frame)
        elif event == "call" and frame.f_back and self._users_files[frame.f_back.f_code.co_filename]:
            self._move(frame.f_back)


class _Monitor(LineFollower):
    """Each piece of code is chosen or passed over once, as it first starts, for all later recordings too."""

    _chosen: "dict[int, CodeType]" = {}
    _chosen_for: object = None

    def __init__(self, is_users: Callable[[str], bool], on_move: OnMove, tool: int) -> None:
        super().__init__(is_users, on_move)
        self._tool, self._thread, events = tool, stdlib.thread_id(), _monitoring.events
        if _Monitor._chosen_for not in (None, is_users):
            _monitoring.restart_events()
        _Monitor._chosen_for = is_users
        self._callbacks = {
            events.PY_START: self._on_start,
            events.CALL: self._on_call,
            events.LINE: self._on_line,
            events.PY_RESUME: self._on_resume,
            events.PY_RETURN: self._on_leave,
            events.PY_YIELD: self._on_leave,
        }
        frame: FrameType | None = stdlib.get_frame()
        self._move(frame)
        while frame is not None:
            if is_users(frame.f_code.co_filename):
                self._choose(frame.f_code)
            frame = frame.f_back
        for event, callback in self._callbacks.items():
            _monitoring.register_callback(tool, event, callback)

    def stop(self) -> None:
        for event in self._callbacks if self._following else ():
            _monitoring.register_callback(self._tool, event, None)
        super().stop()

    def _choose(self, code: CodeType) -> None:
        if id(code) not in self._chosen:
            self._chosen[id(code)], events = code, _monitoring.events
            wanted = events.LINE | events.PY_RESUME | events.PY_RETURN | events.PY_YIELD
            calls = events.CALL if self._users_files[code.co_filename] else 0
            _monitoring.set_local_events(self._tool, code, wanted | calls)

    def _on_start(self, code: CodeType, offset: int) -> object:
        file = code.co_filename
        if self._users_files[file] or (_library_files[file] and _is_a_modules(stdlib.get_frame(1))):
            self._choose(code)
            return None  # or Python 3.13 soon gives no line for a function that has only one
        return _monitoring.DISABLE

    def _on_call(self, code: CodeType, offset: int, called: object, first: object) -> object:
        function = called.__func__ if type(called) is MethodType else called
        if type(function) is FunctionType and _library_files[function.__code__.co_filename]:
            self._choose(function.__code__)
        return _monitoring.DISABLE

    def _is_followed(self, frame: FrameType) -> bool:
        return self._library_moves < _MOST_LIBRARY_MOVES and id(frame.f_code) in self._chosen

    def _on_line(self, code: CodeType, line: int) -> object:
        if line in _inert_lines(code):
            return _monitoring.DISABLE
        if self._matters(code):
            self._move(stdlib.get_frame(1))
        return None

    def _on_resume(self, code: CodeType, offset: int) -> None:
        if self._matters(code):
            self._move(stdlib.get_frame(1))

    def _on_leave(self, code: CodeType, offset: int, value: object) -> None:
        if self._matters(code):
            self._move(stdlib.get_frame(1).f_back)

    def _matters(self, code: CodeType) -> bool:
        if stdlib.thread_id() != self._thread:
            return False
        has_room = self._library_moves < _MOST_LIBRARY_MOVES
        return self._users_files[code.co_filename] or (has_room and not is_compiling())


@cache
def _own_tool() -> int | None:
    """It stays on, since each switch has Python prepare all code again."""
    for tool in _UNCLAIMED_TOOLS if hasattr(_monitoring, "use_tool_id") else ():
        if _monitoring.get_tool(tool) is None:
            _monitoring.use_tool_id(tool, "pytest-gpumem")
            _monitoring.set_events(tool, _monitoring.events.PY_START)
            return tool
    return None


def follow_lines(is_users: Callable[[str], bool], on_move: OnMove) -> LineFollower:
    tool = _own_tool()
    return _Tracer(is_users, on_move) if tool is None else _Monitor(is_users, on_move, tool)


hide_from_compiler(
    _Answers.__missing__,
    _inert_lines,
    _is_a_modules,
    *(
        function
        for kind in (LineFollower, _Tracer, _Monitor)
        for function in vars(kind).values()
        if type(function) is FunctionType
    ),
)
