"""cuBLAS's lasting workspaces: what size they may have, and putting them back after a clear.

A user's tensor can have a workspace's size, so only clearing them tells the two apart.
"""

import os
import re
from contextlib import suppress

import torch

_MIB = 1 << 20
_DEFAULT, _FROM_SM90, _LT = 8_519_680, 32 * _MIB, _MIB
_DETERMINISTIC = (32 * _MIB, 128 << 10)  # :4096:8 and :16:8, which tests set and unset
_ROCM = (32 * _MIB, 76 * _MIB, 128 * _MIB)


def possible_sizes() -> set[int]:
    """Every size that is worth a clear."""
    return {_DEFAULT, _FROM_SM90, _LT, *_DETERMINISTIC, *current_sizes()}


def current_sizes() -> set[int]:
    """The sizes that a workspace made now would have."""
    getters = [getattr(torch._C, f"_cuda_get{name}WorkspaceSize", None) for name in ("Cublas", "CublasLt")]
    if all(getters):
        return {getter() for getter in getters if getter} - {0}
    sizes = set()
    for library in ("CUBLAS", "HIPBLAS", "ROCBLAS"):
        parts = re.findall(r":(\d+):(\d+)", os.environ.get(f"{library}_WORKSPACE_CONFIG", ""))
        sizes.add(sum(int(size) * int(count) for size, count in parts) << 10)
    if not any(sizes):
        major = _major_capability()
        sizes.update(_ROCM if torch.version.hip else [_FROM_SM90 if major >= 9 else _DEFAULT])
    for library in ("CUBLASLT", "HIPBLASLT"):
        setting = os.environ.get(f"{library}_WORKSPACE_SIZE", "")
        sizes.add(int(setting) << 10 if setting.isdecimal() else _LT)
    return sizes - {0}


def _major_capability() -> int:
    """Not `torch.cuda.get_device_capability()`: tests mock that, and what it calls."""
    return int(vars(torch.cuda)["_get_device_properties"](torch._C._cuda_getDevice()).major)


def restore(device: int, *, backward: bool) -> None:
    """Make the default stream's workspaces again, so that later tests find what they would have found."""
    with suppress(RuntimeError), torch.inference_mode(False), torch._C._DisableTorchDispatch():
        matrix = torch.zeros(8, 8, device=f"cuda:{device}", dtype=torch.float32, requires_grad=backward)
        with torch.enable_grad():
            total = torch.nn.functional.linear(matrix @ matrix, matrix, matrix[0]).sum()
        if backward:
            total.backward()
