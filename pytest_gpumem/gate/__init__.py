"""Budgets, tolerance, the baseline store and verdicts."""
