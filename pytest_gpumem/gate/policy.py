"""Decide what fails a test, given its verdict and how the run was started."""

from typing import NamedTuple

from pytest_gpumem.gate.results import Result, Violation
from pytest_gpumem.gate.verdict import Figure


class Policy(NamedTuple):
    uses_baselines: bool = False
    update: bool = False
    ratchet: bool = False
    strict: bool = False
    warn: bool = False

    def failing(self, result: Result, figure: Figure) -> list[Violation]:
        """The violations of one figure that this run doesn't forgive."""
        forgiven = self.update or not result.judged
        return [
            violation
            for violation in result.violations
            if violation.figure == figure and (violation.baseline is None or not forgiven)
        ]

    def objection(self, result: Result, figure: Figure, *, marked_peak: bool) -> str | None:
        """Why a test with no violation of this figure still can't pass."""
        budgets = result.budgets
        has_budget = budgets.max_peak is not None or budgets.max_leak is not None or bool(budgets.regions)
        unknown = [name for name, region in result.regions.items() if region.peak is None]
        if figure == "unreleased":
            unknown_now = result.peak is not None and result.unreleased is None
            return self._unmeasured(budgets.max_leak is not None) if unknown_now else None
        if result.peak is None:
            return self._unmeasured(has_budget)
        if unknown:
            return self._unmeasured(any(name in budgets.regions for name in unknown))
        if not self.strict:
            return None
        if not result.allocations:
            had_memory = result.baseline is not None and result.baseline.peak and not self.update
            if marked_peak or had_memory:
                limit = "a max_peak" if marked_peak else "a baseline"
                return (
                    f"strict: this test has {limit} and allocated nothing; did its work run somewhere else?"
                )
        elif (
            self.uses_baselines
            and result.baseline is None
            and not (has_budget or self.update or self.ratchet)
        ):
            return "strict: this test allocates, and has neither a baseline nor a budget"
        return None

    def _unmeasured(self, has_budget: bool) -> str | None:
        if has_budget:
            return "this test has a budget, and could not be measured"
        return "strict: this test could not be measured" if self.strict else None
