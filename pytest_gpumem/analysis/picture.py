"""The data behind one test's picture: small, plain, and checked when a saved report brings it back.

A *position* is how many of the window's events have happened. Times are microseconds from the trace's start.
"""

from typing import Literal

from msgspec import Struct


class Layer(Struct):
    name: str
    sizes: list[int]


class Curve(Struct):
    """Levels at some positions. Each holds until the next, and the layers add up to the test's own memory."""

    positions: list[int]
    times: list[float] | None
    layers: list[Layer]
    running_peak: list[int]
    allocated: list[int] | None
    """This and the rest are the whole device's."""
    allocated_peak: list[int] | None
    reserved: list[int] | None
    reserved_peak: list[int] | None

    def __post_init__(self) -> None:
        device = self.allocated, self.allocated_peak, self.reserved, self.reserved_peak
        columns = self.times, self.running_peak, *device, *(layer.sizes for layer in self.layers)
        if not self.positions or any(len(c) != len(self.positions) for c in columns if c is not None):
            raise ValueError("the curve is empty, or its columns differ in length")


class PictureRegion(Struct, array_like=True):
    name: str
    begin: int
    end: int
    start_time: float | None
    end_time: float | None


class PictureShare(Struct, array_like=True):
    """What one site, or one operator, holds."""

    name: str
    line: int
    size: int
    count: int


class Block(Struct, array_like=True):
    """A row of the memory events. Operators and paths are indices into `Operators.names`."""

    operator: int | None
    size: int
    allocation: int | None
    release: int | None
    allocated_at: float | None
    released_at: float | None
    released_by: int | None
    path: int


class EventSlice(Struct):
    """The tables of the events from `begin` to `end`. The page adds slices up to make a time window."""

    begin: int
    end: int
    start_time: float | None
    end_time: float | None
    rows: list[list[int | None]]
    bands: list[list[int]]
    peak: int = 0
    """A window takes its `at_peak` column from its highest slice."""


class PathShare(Struct, array_like=True):
    """What one path of calls allocated. The operator and the path are indices into `Operators.names`."""

    operator: int
    path: int
    size: int
    count: int


class Operators(Struct):
    names: list[str]
    columns: list[str]
    """Of a slice's rows. The first is an index into `names`."""
    operator_count: int
    slices: list[EventSlice]
    blocks: list[Block]
    block_count: int
    at_peak: list[PathShare] = []
    """They add up to the peak."""
    paths: list[tuple[int, int]] = []
    """Each operator, and the path of calls through which it allocated most."""


class DevicePicture(Struct):
    unknown_because: str | None = None
    grouped_by: Literal["site", "operator", "nothing"] = "nothing"
    paired: bool = False
    curve: Curve | None = None
    regions: list[PictureRegion] = []
    region_count: int = 0
    at_peak: list[PictureShare] = []
    unreleased: list[PictureShare] = []
    out_of_memory: list[list[int]] = []
    """The position and size of requests that failed."""
    operators: Operators | None = None


class GpuWork(Struct, array_like=True):
    """The kernels, copies or sets of one name that one path of calls launched."""

    device: str
    name: str
    path: str
    count: int
    time: float


class Picture(Struct):
    devices: dict[str, DevicePicture]
    gpu_time: dict[str, dict[str, float | None]] = {}
    gpu_work: list[GpuWork] = []
    """The longest."""
