"""What to measure, parsed from what people type."""

from typing import NamedTuple

from pytest_gpumem.dryrun.machines import parse_gpu
from pytest_gpumem.errors import GpumemError, suggest
from pytest_gpumem.sizes import parse_size

DEVICES = ("auto", "cuda", "cpu")


def parse_globs(value: object) -> tuple[str, ...]:
    globs = [value] if isinstance(value, str) else value
    if not isinstance(globs, list | tuple | set | frozenset) or not all(isinstance(g, str) for g in globs):
        raise GpumemError(f'{value!r} is not a list of sites. Write ["*/rope.py::cached_freqs"].')
    for glob in globs:
        if "::" not in glob and ("*" not in glob or glob.endswith(".py")):
            raise GpumemError(f"{glob!r} matches no site. Write path::function, as in '*/rope.py::*'.")
    return tuple(globs)


class Capacity(NamedTuple):
    size: int
    card: str | None = None


def parse_capacity(value: object) -> Capacity:
    """A size, or the name of a card."""
    text = str(value).strip().lower().replace(" ", "")
    if text[:1].isalpha():
        card = parse_gpu(text)
        return Capacity(card.capacity, card.gpu)
    return Capacity(parse_size(value))


def parse_device(value: object) -> str:
    if value not in DEVICES:
        raise GpumemError(f"{value!r} is not a device. {suggest(str(value), DEVICES)}")
    return str(value)
