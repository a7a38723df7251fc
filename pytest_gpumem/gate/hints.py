"""Likely causes of a violation."""

import json
import re

from pytest_gpumem.gate.baselines.reading import BaselineFile
from pytest_gpumem.gate.results import Holder, Result, Run

_SIGNS_OF_A_LEAK = (".append(", "an autograd graph", "a hook", "a stored exception", "a view of", "<key>")


def find_hints(result: Result, stored: BaselineFile | None, run: Run, *, drew_unseeded: bool) -> list[str]:
    hints = []
    regressed = any(violation.baseline is not None for violation in result.violations)
    if regressed and stored is not None:
        if stored.torch not in (None, run.torch):
            hints.append(f"The baseline was recorded with torch {stored.torch}, and this is {run.torch}.")
        if None not in (stored.threads, run.threads) and stored.threads != run.threads:
            hints.append(f"The baseline was recorded with {stored.threads} CPU threads, not {run.threads}.")
    if result.violations and drew_unseeded:
        hints.append("The test drew random numbers. If they decide its shapes, add --gpumem-seed=0.")
    test_function = "::" + result.name.partition("[")[0].rpartition("::")[2]
    caches = [holder.site for holder in result.holders if not holder.site.endswith(test_function)]
    if caches and all(_looks_like_cache(holder, result) for holder in result.holders):
        hints.append(
            "If this is a cache that fills on first use, it is charged to whichever test comes first. "
            f"Leave it out with:\n@pytest.mark.gpumem(ignore={json.dumps(caches, ensure_ascii=False)})"
        )
    return hints


def _looks_like_cache(holder: Holder, result: Result) -> bool:
    """Advice to ignore a real leak would do harm, so any sign of one counts against it."""
    path = holder.path or ""
    sources = [at.source for site in result.unreleased_blame if site.site == holder.site for at in site.lines]
    if "::" not in holder.site or any(sign in text for sign in _SIGNS_OF_A_LEAK for text in (path, *sources)):
        return False
    if re.search(r"<cache>.*\.\w+", path):  # an lru_cache on a method keeps its whole object
        return False
    return path.startswith("the global ") or "cache" in f"{path} {holder.site}".lower()
