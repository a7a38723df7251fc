"""Baseline files: reading them as people save them, and writing them with the smallest diff."""
