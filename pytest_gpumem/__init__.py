"""Keep GPU memory regressions out of PyTorch code.

The names in `__all__` are the whole public API. Every module in the package is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_gpumem.api.body import GpumemFixture
    from pytest_gpumem.api.measurement import Measurement, measure
    from pytest_gpumem.api.recorded import RecordedTrace, load
    from pytest_gpumem.errors import GpumemError

__all__ = ["GpumemError", "GpumemFixture", "Measurement", "RecordedTrace", "load", "measure"]

# Imported on first use, because pytest imports this package in every run.
_MODULES = {
    "GpumemError": "errors",
    "GpumemFixture": "api.body",
    "Measurement": "api.measurement",
    "RecordedTrace": "api.recorded",
    "load": "api.recorded",
    "measure": "api.measurement",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
