"""One run as the baselines of another."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from pytest_gpumem.gate.changes import recordable, updated
from pytest_gpumem.gate.results import Entry, Run
from pytest_gpumem.revisions.plan import Revision, key_of_test

_COMPILED_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hpp", ".hip", ".pyx", ".pxd", ".rs")


def entries_of(run: Run) -> dict[str, Entry]:
    """Unlike a baseline file, this has the tests that allocated nothing: one that begins to has grown."""
    return {
        key_of_test(result.path, result.name): updated(result, None) or Entry(0, reserved_peak=0)
        for result in recordable(run.tests)
    }


class WhyAbsent(NamedTuple):
    kind: Literal["new", "skipped", "failed", "unmeasured"]
    text: str
    """It follows the test's name."""


def why_absent(test: str, revision: Revision, words: str) -> WhyAbsent:
    """Of a test that has no entry at the revision which `words` name."""
    results = (result for result in revision.run.tests if key_of_test(result.path, result.name) == test)
    result = next(results, None)
    ending = revision.endings.get(test) or next(
        (
            each
            for key, each in revision.endings.items()
            if key == "." or test.startswith((f"{key}::", f"{key}/"))
        ),
        None,
    )
    because = f": {ending.reason}" if ending and ending.reason else ""
    if ending and ending.outcome == "failed":
        return WhyAbsent("failed", f"failed at {words}{because}")
    if result is not None:
        because = "".join(f": {note.removeprefix('not measured: ')}" for note in result.notes[:1])
        return WhyAbsent("unmeasured", f"could not be measured at {words}{because}")
    if ending and ending.outcome == "skipped":
        return WhyAbsent("skipped", f"was skipped at {words}{because}")
    if ending:
        return WhyAbsent("unmeasured", f"was not measured at {words}: it has gpumem(False) there")
    return WhyAbsent("new", f"is new since {words}")


def unbuilt_changes(extensions: Collection[str], changed: Iterable[str]) -> str | None:
    """A note, if the project's compiled modules would have been different at the revision."""
    sources = sorted(path for path in changed if path.endswith(_COMPILED_SOURCES))
    if not (extensions and sources):
        return None
    more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
    return (
        f"The change to {sources[0]}{more} is not compared: each side ran today's build of {min(extensions)}."
    )
