"""Read the addresses of cuBLAS's workspaces from torch's own tables, which Python has no call for.

Each is a std::map in libstdc++'s layout. It is read through /proc/self/mem, so that another layout, or a
thread that changes it meanwhile, gives an error and no crash.
"""

from contextlib import suppress
from ctypes import CDLL, c_void_p
from functools import cache
from os import O_RDONLY
from pathlib import Path
from struct import Struct
from struct import error as ShortRead

from pytest_gpumem import stdlib
from pytest_gpumem.capture.bindings import calls

TABLES = (
    "_ZN2at4cuda33cublas_handle_stream_to_workspaceEv",
    "_ZN2at4cuda35cublaslt_handle_stream_to_workspaceEv",
)
_MAP = Struct("16xQ16xQ")  # its root, and how many nodes it has
_NODE = Struct("8xQQQ16xQ")  # parent, left and right; then, after the handle and the stream, the address
_HEADER = 8  # where in the map its root's parent is
_MOST_NODES = 1 << 16
_ATTEMPTS = 5


@cache
def find_tables() -> list[int]:
    """Their addresses. There are none before torch 2.8 or so, or off Linux."""
    for name in ("libtorch_cuda.so", "libtorch_hip.so"):
        with suppress(OSError, AttributeError):
            library = CDLL(str(Path(calls.package_file).parent / "lib" / name))
            getters = [library[symbol] for symbol in TABLES]
            for getter in getters:
                getter.restype = c_void_p
            return [getter() for getter in getters]
    return []


def workspace_addresses() -> set[int] | None:
    """Of all devices. None if they can't be read."""
    for _ in range(_ATTEMPTS if find_tables() else 0):
        with suppress(OSError, OverflowError, ValueError, ShortRead):
            memory = stdlib.open_descriptor("/proc/self/mem", O_RDONLY)
            try:
                return {address for table in find_tables() for address in _walk(memory, table)}
            finally:
                stdlib.close(memory)
    return None


def _walk(memory: int, table: int) -> list[int]:
    root, count = _MAP.unpack(stdlib.read_at(memory, _MAP.size, table))
    addresses: list[int] = []
    pending = [(root, table + _HEADER)] if root else []
    while pending and len(addresses) < min(count, _MOST_NODES):
        node, reached_from = pending.pop()
        parent, left, right, address = _NODE.unpack(stdlib.read_at(memory, _NODE.size, node))
        if parent != reached_from:
            break
        addresses.append(address)
        pending += ((child, node) for child in (left, right) if child)
    if pending or len(addresses) != count:
        raise ValueError("not a whole tree")
    return addresses
