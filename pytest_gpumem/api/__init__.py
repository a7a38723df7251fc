"""Measuring and loading from Python, with no pytest in them."""
