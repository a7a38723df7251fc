"""Which of a recorded trace's devices its overall figures are about."""

import re
from collections.abc import Iterable

from pytest_gpumem.trace import Trace

HOST_ONLY_NOTE = "The trace has GPU work, but only host memory was recorded, so its GPU memory is unknown."

# TensorFlow's `gpu_host_bfc` and Paddle's `gpu_pinned` are host memory, whatever they start with.
_HOST = re.compile("cpu|host|pinned", re.IGNORECASE)


def is_host(device: str) -> bool:
    return _HOST.search(device) is not None


def in_order(devices: Iterable[str]) -> list[str]:
    """Accelerators by index, then the host."""
    return sorted(devices, key=lambda name: (is_host(name), len(name), name))


def gated_devices(trace: Trace) -> list[str]:
    """The accelerators, or the host for a run that used none. Host memory never stands in for a GPU's."""
    accelerators = [device for device in trace.memory if not is_host(device)]
    used_gpu = accelerators or trace.activities or any(span.kind == "launch" for span in trace.spans)
    return in_order(accelerators if used_gpu else trace.memory)


def trace_notes(trace: Trace) -> list[str]:
    return [*trace.notes, HOST_ONLY_NOTE] if trace.memory and not gated_devices(trace) else list(trace.notes)
