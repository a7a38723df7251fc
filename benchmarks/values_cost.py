"""What values add to the 7B example, which is far beyond their budget: `python benchmarks/values_cost.py`."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/dry_run/test_7b_training_step.py"
ROUNDS = 7


def run(budget):
    """Seconds, and the most host memory in bytes."""
    command = [sys.executable, "-m", "pytest", EXAMPLE, "--gpumem-dry-run=h100", f"--gpumem-values={budget}"]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The example failed with --gpumem-values={budget}")
    return time.perf_counter() - start, usage.ru_maxrss << 10


if __name__ == "__main__":
    run("1G")  # which may compile
    off, on = zip(*((run("0"), run("1G")) for _ in range(ROUNDS)), strict=True)
    for name, runs in (("no values", off), ("values", on)):
        seconds, memory = map(median, zip(*runs, strict=True))
        print(f"{name}: {seconds:.1f} s, {memory / 1e9:.2f} GB")
    print(f"{median(b[0] / a[0] for a, b in zip(off, on, strict=True)):.2f}x")
