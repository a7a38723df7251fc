"""What the programs in this folder share. Each runs its cases on every rank, and writes what they gave."""

import json
import os
import sys
import traceback
from pathlib import Path

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
_cases = []


def case(function):
    _cases.append(function)
    return function


def run_cases():
    """The arguments are the folder for the results, and any cases to choose."""
    results = {}
    for function in (each for each in _cases if each.__name__ in sys.argv[2:] or not sys.argv[2:]):
        try:
            results[function.__name__] = function()
        except Exception:
            results[function.__name__] = traceback.format_exc()
        Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(results), "utf-8")
