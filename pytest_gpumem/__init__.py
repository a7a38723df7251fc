"""Keep GPU memory regressions out of PyTorch code.

The names in `__all__` are the whole public API. Every module in the package is private.

PYTEST_DONT_REWRITE: a dry run imports this before pytest does, which pytest would warn of.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pytest_gpumem import stdlib  # noqa: F401 (bound now, before any test's mocks)

if TYPE_CHECKING:
    from pytest_gpumem.analysis.figures import Figures
    from pytest_gpumem.errors import GpumemError
    from pytest_gpumem.measuring.largest import largest
    from pytest_gpumem.measuring.measurement import Measurement, measure
    from pytest_gpumem.measuring.recorded import RecordedTrace, load
    from pytest_gpumem.plugin.fixture import GpumemFixture

__all__ = [
    "Figures",
    "GpumemError",
    "GpumemFixture",
    "Measurement",
    "RecordedTrace",
    "largest",
    "load",
    "measure",
]

# Imported on first use, because pytest imports this package in every run.
_MODULES = {
    "Figures": "analysis.figures",
    "GpumemError": "errors",
    "GpumemFixture": "plugin.fixture",
    "Measurement": "measuring.measurement",
    "RecordedTrace": "measuring.recorded",
    "largest": "measuring.largest",
    "load": "measuring.recorded",
    "measure": "measuring.measurement",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
