"""What is known of each test and of a run: plain data, and the JSON report's schema."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

REPORT_FORMAT = 1

Size = Annotated[int, Meta(ge=0)]
Status = Literal["ok", "new", "improved", "regressed", "over-budget", "unmeasured"]


class Peak(Struct):
    peak: Size | None


class DeviceEntry(Struct):
    peak: Size
    unreleased: Size | None


class Entry(Struct):
    """A test's baseline."""

    peak: Size
    unreleased: Size | None = 0
    unreleased_count: Size | None = 0
    peak_sites: dict[str, Size] = {}
    unreleased_sites: dict[str, Size] = {}
    regions: dict[str, Peak] = {}
    devices: list[DeviceEntry] = []
    """Only with several, in order of index."""

    def each_device(self) -> list[DeviceEntry]:
        return self.devices or [DeviceEntry(self.peak, self.unreleased)]


class DeviceFigures(Struct):
    peak: Size | None = None
    unreleased: Size | None = None
    unreleased_count: Size | None = None
    allocations: Size | None = None
    earlier_freed: Size | None = None
    earlier_freed_count: Size | None = None
    workspace: Size | None = None
    start: Size | None = None
    device_peak: Size | None = None
    reserved: Size | None = None


class Budgets(Struct, omit_defaults=True):
    max_peak: Size | None = None
    max_leak: Size | None = None
    regions: dict[str, Size] = {}


class SourceLine(Struct):
    line: int
    size: Size
    source: str = ""


class Blame(Struct):
    """One site's share of a figure."""

    site: str
    path: str
    """The site's file, as an editor opens it from the rootdir."""
    size: Size
    count: Size
    lines: list[SourceLine] = []
    """Largest first."""


class Violation(Struct):
    figure: Literal["peak", "unreleased"]
    limit: Size
    actual: Size
    device: str | None = None
    region: str | None = None
    baseline: Size | None = None
    """None when the limit is a budget."""
    sites: list[Blame] = []
    """Who makes up `actual`, largest first."""


class Holder(Struct):
    """Unreleased memory, and what keeps it."""

    site: str
    size: Size
    count: Size = 1
    tensor: str | None = None
    """Dtype and shape, as `float32[4, 512]`."""
    path: str | None = None
    """From a root to the tensor; None when no holder was found."""


class Result(Struct, kw_only=True):
    nodeid: str
    status: Status
    path: str | None
    """The test's file under the rootdir; None for one outside it, which gets no baseline."""
    name: str
    platform: str = ""
    outcome: Literal["passed", "failed", "skipped"] = "passed"
    judged: bool = True
    """False when the test failed or skipped by itself: its figures are then never recorded."""
    peak: Size | None = None
    unreleased: Size | None = None
    unreleased_count: Size | None = None
    allocations: Size | None = None
    earlier_freed: Size | None = None
    earlier_freed_count: Size | None = None
    workspace: Size | None = None
    baseline: Entry | None = None
    tolerance: str = "2%+1K"
    notes: list[str] = []
    hints: list[str] = []
    """Likely causes of a violation, and what to do about them."""
    violations: list[Violation] = []
    budgets: Budgets = field(default_factory=Budgets)
    peak_sites: dict[str, Size] = {}
    unreleased_sites: dict[str, Size] = {}
    regions: dict[str, Peak] = {}
    devices: dict[str, DeviceFigures] = {}
    peak_blame: list[Blame] = []
    unreleased_blame: list[Blame] = []
    holders: list[Holder] = []
    detail: dict[str, Any] | None = None
    """Curves and operator tables for the HTML page."""


class Run(Struct, kw_only=True):
    format: int = REPORT_FORMAT
    platform: str
    torch: str
    device: str = ""
    """What was measured, in words."""
    dry_run: str | None = None
    """The GPU that a dry run stood in for."""
    threads: int | None = None
    """torch's thread count, where CPU tensors were measured."""
    baselines: str | None = "baselines"
    """The baselines folder under the rootdir; None for one outside it."""
    notes: list[str] = []
    tests: list[Result] = []
