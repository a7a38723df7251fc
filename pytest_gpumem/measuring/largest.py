"""`largest()`: the biggest batch or sequence that fits a card."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from math import inf

from pytest_gpumem.dryrun.machines import CONTEXT_SIZE
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.measuring.arguments import parse_capacity
from pytest_gpumem.measuring.body import Body
from pytest_gpumem.measuring.children import watching_children
from pytest_gpumem.measuring.explaining import out_of_memory_in
from pytest_gpumem.measuring.measured import Measured
from pytest_gpumem.measuring.measurement import held_before, largest_footprint, measuring
from pytest_gpumem.measuring.scope import Scope
from pytest_gpumem.sizes import format_size

_NEEDS_CUDA = "largest() needs CUDA. With no GPU, run under a dry run: pytest-gpumem dry-run h100 -- COMMAND"


def largest(step: Callable[[int], object], *, fits: int | str, upto: int) -> int:
    """The largest n from 1 to `upto` for which `step(n)` fits, or 0. `fits` is a size, or a card's name.

    What is alive at the call counts in every try, and what a try leaves behind counts in no other.
    """
    __tracebackhide__ = True
    if not callable(step):
        raise GpumemError("largest() needs a function of one number. Pass `step`, not `step(n)`.")
    if type(upto) is not int or upto < 1:
        raise GpumemError(f"largest(): upto is {upto!r}. Use a whole number from 1.")
    capacity, body = parse_capacity(fits).size, Body.running
    with body.leaving_out(body.recorder.excluded) if body else nullcontext(), watching_children("exclude"):
        before = None
        fitting, too_large = 0, upto + 1
        while too_large - fitting > 1:
            count, ran_out = (fitting + too_large) // 2, False
            with measuring("auto", body.scope.ignore if body else ()) as scope:
                if scope.recorder.trace.source == "cpu-profiler":
                    raise GpumemError(_NEEDS_CUDA)
                try:
                    step(count)
                except Exception as error:
                    if out_of_memory_in(error) is None:
                        raise
                    ran_out = True
            before = before or held_before(scope, body)
            measured = scope.measured()
            footprint = largest_footprint(measured, scope, before)
            if footprint is None:
                why = "; ".join(note.text for note in measured.notes) or "a fixture was not measured"
                raise GpumemError(f"largest() could not measure step({count}): {why}.")
            if ran_out and _level_that_failed(scope, measured) + CONTEXT_SIZE <= capacity:
                warnings.warn(
                    f"largest(): step({count}) ran out of memory here, below {format_size(capacity)}, so the "
                    "result may be too low. Use a larger card, or a dry run of one.",
                    stacklevel=2,
                )
            if ran_out or footprint.total > capacity:
                too_large = count
            else:
                fitting = count
    return fitting


def _level_that_failed(scope: Scope, measured: Measured) -> float:
    """What the process would have reserved with the request that was refused."""
    for device, log in scope.recorder.trace.memory.items():
        if log.out_of_memory and log.out_of_memory[-1].position >= scope.begin.on(device):
            figures = (measured.devices or {}).get(device)
            return log.out_of_memory[-1].size + ((figures and figures.reserved) or 0)
    return inf
