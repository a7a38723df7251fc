"""The last lines of a program under the `dry-run` command: its peak, its kinds, and the card's headroom."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from pytest_gpumem import child_hooks
from pytest_gpumem.dryrun.machines import CONTEXT_SIZE, Machine
from pytest_gpumem.dryrun.world import world_size
from pytest_gpumem.patching import patch
from pytest_gpumem.sizes import format_size

VARIABLE = "GPUMEM_DRY_RUN_SUMMARY"
"""When the command started, in nanoseconds."""

_RECORDS_A_PROGRAM = "pytest_gpumem.measuring.program"
_MEASURING = ("pytest_gpumem.plugin", "pytest_gpumem.measuring.measurement")
_RESETS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")

_highest: dict[int, tuple[int, int]] = {}
"""Each device's peak and reserved bytes. A program may reset the allocator's, so they are saved before."""


def peak_lines(machine: Machine) -> list[str]:
    """For the whole process."""
    _remember()
    return [
        _line(machine, device, peak, reserved) for device, (peak, reserved) in _highest.items() if reserved
    ]


def _remember() -> None:
    torch = sys.modules["torch"]
    for device in range(torch._C._cuda_getDeviceCount() if torch.cuda.is_initialized() else 0):
        stats = torch._C._cuda_memoryStats(device)
        peak, reserved = (stats[f"{name}_bytes"]["all"]["peak"] for name in ("requested", "reserved"))
        before = _highest.get(device, (0, 0))
        _highest[device] = max(peak, before[0]), max(reserved, before[1])


def print_at_exit(machine: Machine) -> None:
    """Call this once torch is imported."""
    torch, process = sys.modules["torch"], os.getpid()
    recordings: dict[int, Any] = {}

    def remember_and_reset(reset: Callable[..., Any], /, *args: Any) -> Any:
        _remember()
        return reset(*args)

    def start_recording() -> None:
        # Tests, their children and `measure()` have recordings of their own, which must begin and end freely.
        is_measured = os.environ.get(child_hooks.VARIABLE) or not sys.modules.keys().isdisjoint(_MEASURING)
        if os.getpid() == process and not is_measured:
            with suppress(Exception):  # it would stop CUDA from starting
                recordings[process] = import_module(_RECORDS_A_PROGRAM).Program(print_so_far)

    def print_so_far(why: str) -> None:
        print(f"gpumem: {why}. Until then:", *peak_lines(machine), sep="\n", file=sys.stderr, flush=True)

    @atexit.register
    def print_summary() -> None:
        if os.getpid() == process:  # not in a fork
            lines = peak_lines(machine)
            for line in lines + (recordings[process].last_lines() if recordings else []):
                print(line, file=sys.stderr)

    torch.cuda._lazy_call(start_recording)
    for name in _RESETS:
        patch(torch._C, name, remember_and_reset)


def _line(machine: Machine, device: int, peak: int, reserved: int) -> str:
    room = machine.capacity - reserved - CONTEXT_SIZE
    rank = f"rank {os.environ['RANK']}, " if "RANK" in os.environ else ""
    if size := world_size():
        rank = f"rank 0 of {size}, "
    figures = f"gpumem: {rank}cuda:{device}: peak {format_size(peak)}, reserved {format_size(reserved)}"
    if sys.modules["torch"]._C._cuda_memoryStats(device)["num_ooms"]:
        return f"{figures}; it ran out of memory on {machine.gpu}. A larger card would show what it needs"
    return (
        f"{figures}; {format_size(abs(room))} {'of headroom' if room >= 0 else 'too much'} on {machine.gpu}, "
        f"after an estimated {format_size(CONTEXT_SIZE)} for CUDA's context"
    )
