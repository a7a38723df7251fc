"""The random generators that decide a test's shapes."""

import ctypes
import random
import sys

_JUST_SEEDED = 624  # a Mersenne twister's position before its first draw
_Twister = ctypes.c_uint32 * 625  # its key, then its position


def seed_all(seed: int) -> None:
    import torch

    random.seed(seed)
    torch.manual_seed(seed)  # CUDA's generators are seeded when, and if, it starts
    if numpy := sys.modules.get("numpy"):  # torch has imported it, if it is installed
        numpy.random.seed(seed)


def fingerprints() -> tuple[object, object]:
    """Of Python's and NumPy's global generators. torch's own draws values, and rarely shapes."""
    state = random.getstate()[1]
    python = (state[1], state[-1]) if state[-1] != _JUST_SEEDED else None
    return python, _numpy_fingerprint()


def _numpy_fingerprint() -> object:
    """Read in place, since this is done for every test and `get_state` is slow."""
    generator = getattr(sys.modules.get("numpy.random"), "get_bit_generator", lambda: None)()
    if type(generator).__name__ != "MT19937":
        return None
    state = _Twister.from_address(generator.ctypes.state_address)  # type: ignore[union-attr]
    return (state[1], state[-1]) if state[-1] < _JUST_SEEDED - 1 else None


def drew_since(before: tuple[object, object]) -> bool:
    return any(now is not None and now != was for now, was in zip(fingerprints(), before, strict=True))
