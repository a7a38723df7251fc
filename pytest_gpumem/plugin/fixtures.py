"""The fixtures that are alive in this process, each with its memory, and which tests use them."""

import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import pytest
from msgspec.structs import replace

from pytest_gpumem.gate.results import Entry, FixtureEntry
from pytest_gpumem.measuring.fixtures import FixtureMemory, settle
from pytest_gpumem.measuring.measured import FixtureFigures
from pytest_gpumem.plugin import compat
from pytest_gpumem.plugin.context import RunContext
from pytest_gpumem.text_files import storable

# pytest runs setUpClass and its kin in fixtures of its own.
_XUNIT = re.compile(r"_(?:xunit|unittest)_(\w+?)_fixture_(.*)")


class LiveFixture:
    def __init__(self, name: str, memory: FixtureMemory) -> None:
        self.name = name
        self.memory = memory
        self.inner: list[LiveFixture] = []
        """Those that its set-up asked for by name."""
        self.baseline: FixtureEntry | None = None
        """The highest `unreleased` that its tests' entries have. The last test may not be among them."""

    @property
    def is_wide(self) -> bool:
        return self.memory.figures.scope != "function"


class LiveFixtures:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.are_measured = context.settings.policy.uses_baselines
        """All or none, since any test may be the first to ask for one that a later test is judged by."""
        self._live: dict[object, LiveFixture] = {}
        """By pytest's definition."""
        self._setting_up: list[LiveFixture] = []
        self._torn_down: list[LiveFixture] = []
        worker = getattr(context.config, "workerinput", {}).get("workerid", "")
        self._instances = (f"{worker}#{number}" for number in count())

    @contextmanager
    def setting_up(self, definition: pytest.FixtureDef[Any], ignore: Sequence[str]) -> Iterator[None]:
        __tracebackhide__ = True
        name, context = _name_of(definition), self._context
        if name is None:
            yield
            return
        identity = FixtureFigures(definition.scope, storable(definition.baseid), next(self._instances))
        fixture = LiveFixture(name, FixtureMemory(context.finder, identity))
        if self._setting_up:
            self._setting_up[-1].inner.append(fixture)
        self._setting_up.append(fixture)
        try:
            with fixture.memory.setting_up(context.kind, context.record_options, ignore):
                yield
        finally:
            self._setting_up.pop()
        self._live[definition] = fixture

    def mark_torn_down(self, definition: pytest.FixtureDef[Any]) -> None:
        if fixture := self._live.pop(definition, None):
            self._torn_down.append(fixture)

    def take_torn_down(self) -> list[LiveFixture]:
        taken, self._torn_down = self._torn_down, []
        return taken

    def close(self) -> None:
        for fixture in [*self._live.values(), *self.take_torn_down()]:
            fixture.memory.end()

    def used_by(self, item: pytest.Item, expected: Container[str]) -> dict[str, LiveFixture]:
        """Those that allocate, might, or are `expected` to. One that a namesake overrides is `name (2)`."""
        pending = [self._live[each] for each in compat.fixture_definitions(item) if each in self._live]
        used: dict[str, LiveFixture] = {}
        for fixture in pending:
            pending += (inner for inner in fixture.inner if inner not in pending)
            if fixture.memory.allocates or fixture.memory.figures.peak is None:
                names = (fixture.name if n == 1 else f"{fixture.name} ({n})" for n in count(1))
                used[next(name for name in names if name not in used)] = fixture
        return {fixture.name: fixture for fixture in pending if fixture.name in expected} | used


class UsedFixtures:
    """One test's part in the lives of fixtures."""

    def __init__(self, live: LiveFixtures, item: pytest.Item, baseline: Entry | None) -> None:
        self._live, self._item, self._baseline = live, item, baseline
        self.used: dict[str, LiveFixture] = {}
        self.ended: list[LiveFixture] = []
        """In this test's teardown, whether or not it used them."""
        self._is_ending = False

    def figures(self) -> dict[str, FixtureFigures] | None:
        """Of those that it has used so far. None if fixtures are not measured."""
        if not self._live.are_measured:
            return None
        if not self._is_ending:
            self.used = self._live.used_by(self._item, self._baseline.fixtures if self._baseline else ())
        for name, stored in self._baseline.fixtures.items() if self._baseline else ():
            if name in self.used and stored.unreleased is not None:
                known = self.used[name].baseline or stored
                self.used[name].baseline = max(known, stored, key=lambda each: each.unreleased or 0)
        # A wider one's `unreleased` is added on the controller, for all of its tests alike.
        return {
            name: replace(each.memory.figures, unreleased=None) if each.is_wide else each.memory.figures
            for name, each in self.used.items()
        }

    def begin_teardown(self) -> None:
        self.figures()
        self._is_ending = True

    def settle(self, references: compat.FixtureRefs, *, completed: bool) -> list[LiveFixture]:
        """Those that have been torn down since the last call. Returns those that left memory behind."""
        for fixture in self.used.values() if not completed else ():
            fixture.memory.may_be_held_by_pytest = True
        ended = self._live.take_torn_down()
        memories = [fixture.memory for fixture in ended]
        settle(memories, references.let_go, hopeless=all(each.may_be_held_by_pytest for each in memories))
        references.give_back()
        self.ended += (fixture for fixture in ended if fixture.memory.allocates)
        return [fixture for fixture in ended if fixture.memory.figures.unreleased]

    def ended_wide(self) -> dict[str, LiveFixture]:
        """Of one that ended twice, as for two parameters, the set-up that is furthest above its baseline."""

        def excess(fixture: LiveFixture) -> int:
            left = fixture.memory.figures.unreleased or 0
            return left - (fixture.baseline.unreleased or 0) if fixture.baseline else 0

        return {fixture.name: fixture for fixture in sorted(self.ended, key=excess) if fixture.is_wide}


def _name_of(definition: pytest.FixtureDef[Any]) -> str | None:
    """None for pytest's own, and ours."""
    if found := _XUNIT.fullmatch(definition.argname):
        kind, owner = found.groups()
        return storable(kind if kind in ("setup_module", "setup_function") else f"{owner}.{kind}")
    is_built_in = str(getattr(definition.func, "__module__", "")).startswith(("_pytest.", "pytest_gpumem."))
    return None if is_built_in else storable(definition.argname)
