"""What cuDNN allocates for reasons that are not the test's: its benchmarks' scratch, and a dropout state.

Both are allocated in native code, so they are told by where they stand among the other events.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pytest_gpumem import stdlib
from pytest_gpumem.capture.bindings import calls, hide_from_compiler
from pytest_gpumem.capture.cuda.device_log import DeviceLog
from pytest_gpumem.capture.cuda.workspaces import on_the_default_stream
from pytest_gpumem.capture.holders.tensors import live_addresses
from pytest_gpumem.capture.recorder import TORCH_ERRORS, EventRange, Position
from pytest_gpumem.trace import Stack, is_generated

_CONVOLUTION = re.compile(r"conv(?:_transpose)?[123]d|convolution")
_BACKWARD_NODES = ("ConvolutionBackward0", "CudnnConvolutionBackward0", "CudnnConvolutionTransposeBackward0")

_state_sizes: dict[int, int] = {}


class Benchmarks:
    """With `cudnn.benchmark`, a shape's first convolution tries plans in a workspace that free memory caps.

    The fastest is kept, and its workspace varies too. So all of the convolutions' scratch is left out.
    """

    def __init__(self, now: Callable[[], Position]) -> None:
        self._now = now
        self._on: list[EventRange] = [EventRange(Position({}))] if calls.cudnn_benchmarks() else []
        self._in_backward: list[EventRange] = []
        self._searched: dict[str, int] = {}
        self._latest: dict[str, list[int]] = {}
        """The allocations since the last free that was not of scratch."""

    @property
    def is_on(self) -> bool:
        return bool(self._on) and self._on[-1].end is None

    def on_switch(self) -> None:
        if calls.cudnn_benchmarks() and not self.is_on:
            self._on.append(EventRange(self._now()))
        elif self.is_on and not calls.cudnn_benchmarks():
            self._on[-1].end = self._now()

    @contextmanager
    def watching_backward(self, roots: Any) -> Iterator[None]:
        """Autograd's threads have no Python frames, so hooks tell when a convolution runs there."""
        with ExitStack() as hooks:
            for node in _convolutions_under(roots):
                event_range = EventRange(Position())
                self._in_backward.append(event_range)
                hooks.enter_context(node.register_prehook(self._setter(event_range, "begin")))
                hooks.enter_context(node.register_hook(self._setter(event_range, "end")))
                hooks.callback(self._end, event_range)
            yield

    def _end(self, event_range: EventRange) -> None:
        """A node that failed has not run its hook."""
        if event_range.end is None:
            event_range.end = self._now()

    def _setter(self, event_range: EventRange, end: str) -> Callable[..., None]:
        def hook(*gradients: object) -> None:
            setattr(event_range, end, self._now())

        hide_from_compiler(hook)
        return hook

    def new_scratch(self, device: str, log: DeviceLog) -> list[int]:
        """Scratch is freed with nothing but other scratch in between. A plan may need none."""
        sizes, addresses, stack_of = log.log.sizes, log.log.addresses or (), log.stack_as_recorded
        begin, end = self._searched.get(device, 0), len(sizes)
        self._searched[device] = end

        def new_in(event_ranges: list[EventRange]) -> Iterator[int]:
            for span in (each.on(device, end) for each in event_ranges):
                yield from range(max(begin, span.start), min(end, span.stop))

        in_backward, found = set(new_in(self._in_backward)), []
        latest = self._latest.setdefault(device, [])
        for index in new_in(self._on):
            if sizes[index] > 0:
                latest.append(index)
                continue
            made = latest.pop() if latest and addresses[latest[-1]] == addresses[index] else None
            # An output that is dropped at once looks the same, but scratch comes after the output.
            is_in_call = made is not None and bool(latest) and stack_of(latest[-1]) == stack_of(made)
            if made is not None and (made in in_backward or (is_in_call and _convolves(stack_of(made)))):
                found.append(made)
            else:
                latest.clear()
        return found


def _convolutions_under(roots: Any) -> list[Any]:
    with calls.no_torch_functions():
        pending = [getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return [node for node in seen if type(node).__name__ in _BACKWARD_NODES]


def _convolves(stack: Stack) -> bool:
    generated = [frame for frame in stack if is_generated(frame.file)]
    callers = (f for f in stack if not f.function.startswith("__torch_") and not f.file.endswith("_ops.py"))
    frame = next(iter(generated or callers), None)
    source = stdlib.source_lines(frame.file)[frame.line - 1 : frame.line] if frame else []
    return _CONVOLUTION.search("".join(source)) is not None


def needs_dropout_state_size(device: int, log: DeviceLog) -> bool:
    return device not in _state_sizes and any(log.free_of(index) is None for index in log.by_rnn)


def learn_dropout_state_size(device: int) -> int:
    """Make one. It has its own seed, so it draws from no generator. Clearing the real one would."""
    _state_sizes[device] = 0
    with suppress(*TORCH_ERRORS), on_the_default_stream(device):
        state = calls.make_dropout_state(0.5, True, 1, dtype=calls.uint8, device=f"cuda:{device}")
        _state_sizes[device] = state.numel()
    return _state_sizes[device]


def take_dropout_states(device: int, log: DeviceLog) -> list[int]:
    """A recurrent layer's first call in training makes one, and so does its first after each new seed."""
    sizes, addresses = log.log.sizes, log.log.addresses or ()
    sized = [index for index in log.by_rnn if sizes[index] == _state_sizes.get(device)]
    log.by_rnn.clear()
    tensors = live_addresses() if sized else set()
    states: list[int] = []
    for index in reversed(sized):
        freed_at = log.free_of(index)
        is_in_use = freed_at is None and addresses[index] not in tensors
        was_replaced = freed_at is not None and bool(states) and freed_at > states[-1]
        if is_in_use or was_replaced:
            states.append(index)
    return states


hide_from_compiler(Benchmarks.on_switch, Benchmarks._end, Benchmarks._setter, _convolutions_under)
