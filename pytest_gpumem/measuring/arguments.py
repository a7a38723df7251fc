"""What to measure, parsed from what people type."""

from pytest_gpumem.errors import GpumemError, suggest

DEVICES = ("auto", "cuda", "cpu")


def parse_globs(value: object) -> tuple[str, ...]:
    globs = [value] if isinstance(value, str) else value
    if not isinstance(globs, list | tuple | set | frozenset) or not all(isinstance(g, str) for g in globs):
        raise GpumemError(f'{value!r} is not a list of sites. Write ["*/rope.py::cached_freqs"].')
    for glob in globs:
        if "::" not in glob and ("*" not in glob or glob.endswith(".py")):
            raise GpumemError(f"{glob!r} matches no site. Write path::function, as in '*/rope.py::*'.")
    return tuple(globs)


def parse_device(value: object) -> str:
    if value not in DEVICES:
        raise GpumemError(f"{value!r} is not a device. {suggest(str(value), DEVICES)}")
    return str(value)
