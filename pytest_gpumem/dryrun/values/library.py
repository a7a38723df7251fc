"""Load the native library, and have it wrap torch's CUDA operators when CUDA starts."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_double, c_int64

import torch

from pytest_gpumem.dryrun import build, toolkit
from pytest_gpumem.dryrun.values import LACK_VARIABLE, operators, references
from pytest_gpumem.dryrun.values.untraced import untraced
from pytest_gpumem.errors import GpumemError

_Callback = ctypes.CFUNCTYPE(None)
_SIGNATURES = {
    "gpumem_wrap": (None, c_char_p, c_char_p),
    "gpumem_start": (c_bool, _Callback),
    "gpumem_open_account": (None, c_double, c_bool),
    "gpumem_spend": (c_bool, c_double, c_double, c_double),
    "gpumem_begin_compiled": (c_int64,),
}
_kept: list[object] = []


def load(budget: int) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(build.built_values(toolkit.find_toolkit())))
    except OSError as error:
        raise GpumemError(f"its library did not load ({error}). Delete it, or set CXX.") from None
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    library.gpumem_open_account(budget, False)
    operator = torch.library.Library("gpumem", "FRAGMENT")
    operator.define("reference(str name, Any[] arguments, int seed) -> Tensor?[]")
    operator.impl("reference", untraced(references.call), "CompositeExplicitAutograd")

    def wrap_new_operators() -> None:
        for name, traits in operators.not_yet_wrapped():
            library.gpumem_wrap(name.encode(), " ".join(traits).encode())

    callback = _Callback(untraced(wrap_new_operators))

    def start() -> None:
        if not library.gpumem_start(callback):
            os.environ[LACK_VARIABLE] = "it can follow only torch's native allocator."

    _kept.extend([operator, callback])
    torch.cuda._lazy_call(start)
    return library
