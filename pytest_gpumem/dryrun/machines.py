"""The machines that a dry run can stand in for: a GPU from gpus.csv, and how many of it."""

import csv
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pytest_gpumem.errors import GpumemError, suggest

MAX_COUNT = 16  # MAX_DEVICES in runtime/runtime.h
CONTEXT_SIZE = 426 << 20
"""An estimate for any card: the larger of the two public figures, which is an RTX 6000 Ada's."""


@dataclass(frozen=True)
class Machine:
    """Identical GPUs. Sizes are bytes, for each GPU."""

    gpu: str
    product: str
    capability: int
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_memory: int
    l2_cache: int
    capacity: int
    count: int = 1

    @property
    def name(self) -> str:
        return self.gpu if self.count == 1 else f"{self.gpu}x{self.count}"


@cache
def known_gpus() -> dict[str, Machine]:
    lines = Path(__file__).with_name("gpus.csv").read_text(encoding="utf-8").splitlines()
    return {
        row["gpu"]: Machine(
            gpu=row["gpu"],
            product=row["product"],
            capability=int(row["capability"]),
            multiprocessors=int(row["multiprocessors"]),
            threads_per_multiprocessor=int(row["threads_per_multiprocessor"]),
            shared_memory=int(row["shared_memory_kib"]) << 10,
            l2_cache=int(row["l2_cache_kib"]) << 10,
            capacity=int(row["capacity_mib"]) << 20,
        )
        for row in csv.DictReader(lines)
    }


def parse_machine(text: str) -> Machine:
    """The machine for `h100`, or `h100x2` for two of them."""
    gpus = known_gpus()
    gpu, count = text.strip().lower(), 1
    if match := re.fullmatch(r"(.*[0-9].*)x([0-9]{1,9})", gpu):  # the x of rtx3090 is not a count
        gpu, count = match[1], int(match[2])
    elif (match := re.fullmatch(r"([0-9]{1,2})x(.+)", gpu)) and match[2] in gpus:
        raise GpumemError(f"The count goes after the GPU. Did you mean {match[2]}x{match[1]}?")
    if gpu not in gpus:
        raise GpumemError(f"{text!r} is not a GPU that a dry run knows. {suggest(gpu, gpus)}")
    if not 1 <= count <= MAX_COUNT:
        raise GpumemError(f"A dry run has 1 to {MAX_COUNT} GPUs, not {count}. Write a count as in {gpu}x2.")
    return replace(gpus[gpu], count=count)
