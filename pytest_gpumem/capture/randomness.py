"""The random generators that decide a test's shapes."""

import random
import sys

_JUST_SEEDED = 624  # a Mersenne twister's position before its first draw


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
    generator = sys.modules.get("numpy.random")
    twister = generator.get_state(legacy=False)["state"] if generator else {}
    drawn = twister.get("pos", _JUST_SEEDED) < _JUST_SEEDED - 1
    return python, (int(twister["key"][1]), twister["pos"]) if drawn else None


def drew_since(before: tuple[object, object]) -> bool:
    return any(now is not None and now != was for now, was in zip(fingerprints(), before, strict=True))
