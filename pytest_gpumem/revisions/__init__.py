"""Measure the selected tests at another git revision, in a checkout of its own, and compare the runs."""
