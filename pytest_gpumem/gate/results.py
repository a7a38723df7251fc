"""What is known of each test and of a run: plain data, and the JSON report's schema."""

from typing import Any, Literal

from msgspec import Struct, field

from pytest_gpumem import stdlib
from pytest_gpumem.analysis.figures import Size
from pytest_gpumem.gate.formats import REPORT_FORMAT, Entry, TestRow
from pytest_gpumem.measuring.measured import BODY, Blame, Figure, Holder, Key, Parts
from pytest_gpumem.text_files import storable

Status = Literal[
    "out-of-memory",
    "growing",
    "over-budget",
    "regressed",
    "no-baseline",
    "unmeasured",
    "new",
    "improved",
    "ok",
]
"""Most urgent first."""
Outcome = Literal["passed", "failed", "skipped"]


class Budgets(Struct, omit_defaults=True):
    max_peak: Size | None = None
    max_leak: Size | None = None
    regions: dict[str, Size] = {}
    fits: Size | None = None
    card: str | None = None
    """The one that `fits` named."""

    def by_part(self) -> dict[tuple[Key, Figure], int]:
        sizes: dict[tuple[Key, Figure], int | None] = {
            (BODY, "peak"): self.max_peak,
            (BODY, "unreleased"): self.max_leak,
            **{(Key("region", name), "peak"): size for name, size in self.regions.items()},
        }
        return {subject: size for subject, size in sizes.items() if size is not None}


class Violation(Struct, frozen=True):
    """A figure above a budget or a baseline."""

    figure: Figure
    limit: Size
    actual: Size
    device: str | None = None
    region: str | None = None
    baseline: Size | None = None
    """None when the limit is a budget."""
    sites: list[Blame] = []
    """Who makes up `actual`, by growth if that is known, else largest first."""
    fixture: str | None = None
    details: list[str] = []
    process: str | None = None
    """The child in which it is."""
    function: str | None = None
    """The innermost that grew. `function_peak`, `allocated` and `per_step` are figures of that function."""

    @property
    def key(self) -> Key:
        if self.fixture is not None:
            return Key("fixture", self.fixture, self.process or "")
        return Key("body" if self.region is None else "region", self.region or "", self.process or "")


class Problem(Struct, frozen=True):
    """Any other reason for which the gate doesn't pass a test."""

    status: Status
    text: str
    figure: Figure = "peak"
    """The one that it is about, which says whether it is known after the body or after teardown."""
    place: str | None = None
    """As `path:line`."""
    sites: list[Blame] = []
    details: list[str] = []


class Result(TestRow, frozen=True, kw_only=True):
    """A test's row in the reports."""

    nodeid: str
    path: str | None
    """The test's file under the rootdir; None for one outside it, which gets no baseline."""
    name: str
    platform: str = ""
    status: Status
    outcome: Outcome = "passed"
    judged: bool = True
    """False when the test failed or could not run: its figures are then never recorded."""
    stopped_at: str | None = None
    """Where a dry run cut it short."""
    baseline: Entry | None = None
    renamed_from: str | None = None
    """The test that `baseline` was recorded for, as `path::name`, if that is another."""
    tolerance: str = "2%"
    notes: list[str] = []
    note_kinds: list[str] = []
    """One for each note. Older reports have none."""
    hints: list[str] = []
    """Likely causes of a violation, and what to do about them."""
    violations: list[Violation] = []
    problems: list[Problem] = []
    budgets: Budgets = field(default_factory=Budgets)
    holders: list[Holder] = []
    packages: dict[str, str] = {}
    detail: dict[str, Any] | None = None
    """Curves and operator tables for the HTML page."""

    @property
    def read_unknown(self) -> bool:
        return "read-before-peak" in self.note_kinds


class Run(Struct, kw_only=True):
    format: int = REPORT_FORMAT
    platform: str
    torch: str
    plugin: str | None = None
    """The version of pytest-gpumem."""
    device: str = ""
    """What was measured, in words."""
    card: str | None = None
    dry_run: str | None = None
    """The GPU that a dry run stood in for."""
    values: int | None = None
    """Its budget for values."""
    world_size: int | None = None
    """The number of ranks that a dry run simulated."""
    rank: int | None = None
    """Of pytest itself, under a launcher such as torchrun."""
    against: str | None = None
    """The revision that the baselines were measured at, in words, if they are not from files."""
    recorder: str | None = None
    """What saw the allocations, where CPU tensors were measured: `tracker` or `profiler`."""
    threads: int | None = None
    """torch's thread count, where CPU tensors were measured."""
    baselines: str | None = "baselines"
    """The baselines folder under the rootdir; None for one outside it."""
    failed: bool = False
    """Whether the gate failed the run as a whole. A note says why."""
    unchecked_functions: list[str] = []
    """Against a revision: those that changed and use tensors, and that no test checked."""
    notes: list[str] = []
    tests: list[Result] = []


def package_versions(parts: Parts) -> dict[str, str]:
    """From the modules, since a test may have mocked the files."""
    names = sorted({name for part in parts.values() for name in part.packages})
    found = {name: getattr(stdlib.modules.get(name), "__version__", None) for name in names}
    return {name: storable(str(version)) for name, version in found.items() if isinstance(version, str)}
