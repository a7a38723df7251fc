"""What a card needs for some work: all that is older, the work's reserved memory, and two estimates."""

from collections.abc import Mapping

from pytest_gpumem.dryrun.machines import CONTEXT_SIZE
from pytest_gpumem.measuring.measured import FixtureFigures, Footprint, Measured

_THREADS_WITH_A_WORKSPACE = 2  # the test's and autograd's


def footprint_of(
    measured: Measured,
    fixtures: Mapping[str, FixtureFigures],
    older: Mapping[str, int],
    workspace_size: int | None,
) -> Footprint | None:
    """On the device that needs most. `older` is what else each holds. None if a part is unknown."""
    if (
        measured.devices is None
        or workspace_size is None
        or any(each.held is None for each in fixtures.values())
    ):
        return None
    held = dict(older)
    for device, size in (pair for each in fixtures.values() for pair in each.held_on.items()):
        held[device] = held.get(device, 0) + size
    in_set_up = max(((each.peak or 0) - (each.held or 0) for each in fixtures.values()), default=0)
    fixed = {"workspaces": _THREADS_WITH_A_WORKSPACE * workspace_size, "context": CONTEXT_SIZE}
    found = []
    for device in sorted({*held, *measured.devices}):
        figures = measured.devices.get(device)
        peak, reserved = (figures.peak or 0, figures.reserved_peak or 0) if figures else (0, 0)
        before = held.get(device, 0) + max(0, in_set_up - reserved)
        found.append(Footprint(device=device, fixtures=before, body=peak, waste=reserved - peak, **fixed))
    return max(found, key=lambda each: each.total, default=Footprint())
