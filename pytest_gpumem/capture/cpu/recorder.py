"""One recording of CPU tensors."""

from array import array
from collections.abc import Iterator
from itertools import count
from operator import itemgetter
from typing import Any

from pytest_gpumem import stdlib
from pytest_gpumem.capture.bindings import calls, hide_from_compiler
from pytest_gpumem.capture.cpu.lines import follow_lines
from pytest_gpumem.capture.cpu.threads import ThreadWatch
from pytest_gpumem.capture.profiler import ProfilerSession
from pytest_gpumem.capture.recorder import MARKER, Mark, Recorder, RecordOptions
from pytest_gpumem.gc_pause import collector_paused
from pytest_gpumem.notes import Note
from pytest_gpumem.trace import MemoryLog, Stack, Trace

LINE_LIMIT = 100_000
"""Past this many lines of the user's code, sites give way."""
_DISPLACED = Note(
    "other-profiler", "another profiler was running, and torch allows only one; CUDA needs none"
)
_PARTIAL = Note(
    "other-threads-ran", "partial: other threads ran, and the CPU profiler sees only the test's own"
)


class CpuRecorder(Recorder):
    def __init__(self, options: RecordOptions) -> None:
        self._sizes, self._addresses, self._times = array("q"), array("Q"), array("d")
        self._stacks: list[Stack] = []
        log = MemoryLog(self._sizes, self._addresses, self._times, self._stacks)
        super().__init__(Trace("cpu-profiler", {"cpu": log}), options)
        self._markers: dict[int, Mark | Stack] = {}
        self._marker_numbers = count()
        self._stack: Stack = ()
        self._moves = 0
        self._mapped: set[int] = set()
        self._threads = ThreadWatch()
        self._session = ProfilerSession(options.operators_folder, self.profiler_exports, self._go_blind)
        self._lines = follow_lines(options.is_users, self._on_move)

    def _go_blind(self) -> None:
        self.blind = _DISPLACED

    def mark(self) -> Mark:
        mark = Mark()
        self._leave_marker(mark)
        return mark

    def _on_move(self, stack: Stack, in_users_code: bool) -> None:
        self._moves += in_users_code
        if self._moves == LINE_LIMIT and self.options.every_site:
            self._lines.each_line = False
        elif self._moves == LINE_LIMIT:
            self._lines.stop()
            limit = f"figures are exact, but only the first {LINE_LIMIT:,} lines that ran have sites"
            self.note(Note("site-limit", limit))
            stack = ()
        self._leave_marker(stack)

    def _leave_marker(self, meaning: Mark | Stack) -> None:
        """An empty labelled range, which the profiler puts in order with the memory events."""
        if self._session.running and not self.blind and self._session.thread == stdlib.thread_id():
            number = next(self._marker_numbers)  # a garbage collection may leave markers in between
            self._markers[number] = meaning
            # These calls look torch up by name, and the test of an optional import puts a stand-in there.
            found = stdlib.modules.get("torch", calls.package)
            stdlib.modules["torch"] = calls.package
            try:
                calls.end_label(calls.begin_label(f"{MARKER}{number}"))
            finally:
                stdlib.modules["torch"] = found

    def _read(self) -> bool:
        if self._session.thread != stdlib.thread_id():
            return False
        if self._threads.others_worked():
            self.note(_PARTIAL)
            self.misses_frees = True
        with collector_paused():
            result = self._session.stop()
            if result is not None:
                self._log(result.experimental_event_tree())
                if not self.blind:
                    self._session.start()
        return True

    def _log(self, roots: list[Any]) -> None:
        markers, self._markers = self._markers, {}
        for time, size, value in sorted(_flatten(roots, self._mapped), key=itemgetter(0)):
            if size:
                self._sizes.append(size)
                self._addresses.append(value)
                self._times.append(time / 1000)
                self._stacks.append(self._stack if size > 0 else ())
                continue
            meaning = markers.pop(value)
            if isinstance(meaning, Mark):
                meaning.positions = {"cpu": len(self._sizes)}
            else:
                self._stack = meaning
        if markers:  # the profiler lost them, and so events too
            self._go_blind()

    def stop_detail(self) -> None:
        self._lines.stop()

    def close(self) -> None:
        self._lines.stop()
        self._session.stop()


def _flatten(roots: list[Any], mapped: set[int]) -> Iterator[tuple[int, int, int]]:
    """(time, size, address) for each CPU memory event, and (time, 0, number) for each marker.

    Mapped memory is left out: a DataLoader's workers allocate its batches, which arrive when they will.
    """
    cpu = calls.device("cpu")
    pending = roots[::-1]
    while pending:
        event = pending.pop()
        name = event.name
        if name.startswith(MARKER):
            yield event.start_time_ns, 0, int(name[len(MARKER) :])
        elif name == "[memory]" and event.tag == calls.ALLOCATION:
            fields = event.extra_fields
            if fields.device == cpu and (size := fields.alloc_size):
                address = fields.ptr
                if size > 0 and not fields.total_allocated:
                    mapped.add(address)
                elif address in mapped:
                    mapped.remove(address)
                    if size > 0:  # it was unmapped on another thread
                        yield event.start_time_ns, size, address
                else:
                    yield event.start_time_ns, size, address
            continue
        pending += event.children[::-1]  # a marker has those of a garbage collection


hide_from_compiler(CpuRecorder.mark, CpuRecorder._on_move, CpuRecorder._leave_marker)
