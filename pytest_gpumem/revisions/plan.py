"""What to run at a revision, and what comes back. Plain data, which passes between processes as JSON."""

from msgspec import Struct

from pytest_gpumem.gate.results import Run

PLUGIN = "pytest_gpumem.plugin.revision_run"
"""The other end: it is loaded into each pytest that we start."""


class Plan(Struct, kw_only=True):
    """The user's run, as it is in the working tree."""

    rootdir: str
    folder: str
    """Where pytest was started."""
    folder_is_on_path: bool
    """As `python -m pytest` has it, and `pytest` doesn't."""
    args: list[str]
    """Without our own options."""
    given: dict[str, str]
    """The arguments that say where tests are, each with its file or folder."""
    tests: list[str]
    """Each as `key_of_test` spells it, in the order in which they run."""
    settings: list[str]
    """Arguments that have the revision measured as the working tree is, whatever its own ini file says."""
    seed: int | None = None
    """pytest-randomly's, which would otherwise give each side other shapes."""
    head: Run
    """What it measures on, with no tests."""


class Order(Struct):
    """For a pytest in a checkout."""

    paths: list[str]
    tests: list[str]
    old_names: dict[str, str]
    """For each test that seems to have been renamed or moved since, what to run if it is not there."""
    settings: list[str]
    seed: int | None
    endings_file: str


class Ending(Struct):
    """Of a test; or of a class, a file or a folder that could not be collected."""

    outcome: str
    reason: str = ""
    old_name: str | None = None
    """The test that ran in its place."""
    raised_in: str = ""
    """The innermost of the project's files in its traceback, from the rootdir."""
    asserted_after: list[str] = []
    """If it failed an assertion, the functions in which it had allocated."""


class Revision(Struct):
    """What a plan measured at one commit."""

    run: Run
    endings: dict[str, Ending] = {}
    unbuilt: str | None = None
    """A note, if compiled code has changed since, and the run had today's build."""


def key_of_test(path: str | None, name: str) -> str:
    return f"{path}::{name}"
