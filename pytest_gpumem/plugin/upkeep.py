"""What a finished run does to the baselines, and says about them."""

import os
from pathlib import Path

import pytest

from pytest_gpumem.gate.baselines.stale import find_stale
from pytest_gpumem.gate.baselines.store import Store
from pytest_gpumem.gate.changes import ratcheted, updated
from pytest_gpumem.gate.results import Run
from pytest_gpumem.plugin.census import Census
from pytest_gpumem.plugin.settings import Settings


class Upkeep:
    def __init__(self, config: pytest.Config, settings: Settings, store: Store, runs: list[Run]) -> None:
        self._config = config
        self._settings = settings
        self._store = store
        self._runs = runs
        self.notes: list[str] = []
        self.next_step: str | None = None

    def carry_out(self, *, passed: bool) -> None:
        policy, baselines = self._settings.policy, self._store.baselines
        if policy.update or policy.ratchet:
            counts = self._store.record(self._runs, updated if policy.update else ratcheted)
            self.notes.append(
                f"{counts['added']} added and {counts['changed']} changed in {baselines.folder_name}."
            )
            if passed:
                self.next_step = "commit the baselines" if counts else "nothing to commit"
        else:
            for run in self._runs:
                if not baselines.keys(run.platform) and baselines.platforms():
                    others = ", ".join(baselines.platforms())
                    self.notes.append(f"There are no baselines for {run.platform}, only for {others}.")
        self._handle_stale(passed=passed)

    def _handle_stale(self, *, passed: bool) -> None:
        config = self._config
        census = config.pluginmanager.get_plugin("gpumem-census")
        assert isinstance(census, Census)
        stale: dict[str, set[str]] = {}
        for run in self._runs:
            stale |= find_stale(
                self._store.baselines,
                run.platform,
                census.whole_files(),
                config.rootpath,
                self._searched_folders(),
                with_doctests=config.getoption("doctestmodules", False),
            )
        count = sum(map(len, stale.values()))
        hindrance = census.why_partial() or (None if passed else "the run did not pass")
        if self._settings.prune and hindrance:
            self.notes.append(f"Nothing was pruned, because {hindrance}.")
        elif self._settings.prune:
            self.notes.append(f"{self._store.delete(stale) if stale else 0} stale pruned.")
            self.next_step = "commit the baselines" if stale else self.next_step
        elif count:
            self.notes.append(
                f"{count} stale (baselines of tests that are gone): delete with --gpumem-prune."
            )

    def _searched_folders(self) -> list[Path]:
        config = self._config
        if config.args_source == pytest.Config.ArgsSource.TESTPATHS:
            return [config.rootpath]  # the whole suite, which a deleted folder was part of
        return [Path(os.path.abspath(config.invocation_params.dir / arg)) for arg in config.args]
