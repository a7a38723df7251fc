"""Check `pytest-gpumem show --json` against a folder of real traces and their `expected.json`.

Usage: python .ci/check_traces.py FOLDER
"""

import contextlib
import io
import json
import sys
from pathlib import Path

from pytest_gpumem.cli import main

TIME_TOLERANCE_US = 0.1  # the expected times are rounded to one decimal


def mismatches(path: Path, expected: dict) -> list[str]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main(["show", str(path), "--json"])
    if code:
        return [f"exit code {code}"]
    shown = json.loads(output.getvalue())
    if set(shown["devices"]) != set(expected["devices"]):
        return [f"devices are {sorted(shown['devices'])}, not {sorted(expected['devices'])}"]
    found = [
        f"{device} {name} is {shown['devices'][device][name]}, not {value}"
        for device, figures in expected["devices"].items()
        for name, value in figures.items()
        if shown["devices"][device][name] != value
    ]
    for name, value in expected.get("gpu_time_us", {}).items():
        actual = shown["gpu_time_us"][name]
        if actual is None or abs(actual - value) > TIME_TOLERANCE_US:
            found.append(f"GPU {name} time is {actual}, not {value}")
    return found


def check_folder(folder: Path) -> int:
    file = folder / "expected.json"
    if not (answers := file.exists() and json.loads(file.read_text())):
        print(f"Nothing was checked: {file} is missing or empty.", file=sys.stderr)
        return 1
    failed = 0
    for name, expected in answers.items():
        found = mismatches(folder / name, expected)
        failed += bool(found)
        for mismatch in found:
            print(f"{name}: {mismatch}")
    print(f"{len(answers) - failed} of {len(answers)} traces match.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(check_folder(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
