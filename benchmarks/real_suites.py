"""What the plugin costs on samples of public suites, set up as docs/guide/ci.md recommends.

    python benchmarks/real_suites.py --device=cuda path/to/kornia path/to/peft

A folder is a clone, named as below, whose tests' dependencies are installed. With no GPU, `cuda` is a dry run
with values for every contender. Only the tests that pass under plain pytest are timed.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

from overhead import MEMRAY, PLAIN, PROFILER, REPORTING, UPDATING
from race import Checkout, Contender, race
from tabulate import tabulate

SUITES = {
    "kornia": (  # at b4f5a78
        *("tests/geometry", "tests/filters", "tests/augmentation", "tests/losses", "--device={device}"),
        "-knot dynamo and not onnx and not gradcheck and not jit and not compile and not pretrained",
    ),
    "peft": ("tests/test_custom_models.py",),  # at 5d602fd
    "torchmetrics": (
        "tests/unittests/classification/test_accuracy.py",
        "tests/unittests/regression/test_r2.py",
        "-mnot DDP",
    ),  # at dab0333; it checks itself against scikit-learn
}
SLOW_SECONDS = 0.25
FAILING = Contender("all over budget", (*REPORTING.arguments, "--gpumem-max-peak=1"))


def row(folder, device, size, contenders):
    paths = [str(folder), str(folder / "src"), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    environment["HF_HUB_OFFLINE"] = "1"
    arguments = ("-psuite_sample", f"--sample-size={size}", "-pno:cacheprovider", "-oaddopts=", "--tb=short")
    arguments += tuple(each.replace("{device}", device) for each in SUITES[folder.name])
    checkout = Checkout(folder, arguments, environment)
    with tempfile.TemporaryDirectory() as scratch:
        race(scratch, checkout, device, [UPDATING], size)
        timings = race(scratch, checkout, device, [PLAIN, *contenders], 5)
    passed = timings[PLAIN].seconds.keys() - timings[PLAIN].failed
    seconds = {each: sum(timing.seconds[test] for test in passed) for each, timing in timings.items()}
    ratios = [f"{seconds[each] / seconds[PLAIN]:.2f}x" if each in seconds else "" for each in contenders]
    added = [timings[REPORTING].seconds[test] - timings[PLAIN].seconds[test] for test in passed]
    slow = [each for each in added if each > SLOW_SECONDS]
    return [
        f"{folder.name}, {len(passed)} tests",
        f"{seconds[PLAIN] / len(passed) * 1e3:.0f} ms",
        *ratios,
        f"{median(added) * 1e3:.1f} ms",
        f"{len(slow)}, with {sum(slow) / sum(added):.0%} of all",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=lambda text: Path(text).resolve(), metavar="FOLDER")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", type=int, default=150, help="of each sample")
    parser.add_argument("--no-peers", action="store_true", help="only the plugin, which is much quicker")
    args = parser.parse_args()
    if unknown := [folder.name for folder in args.folders if folder.name not in SUITES]:
        parser.error(f"{unknown[0]} is none of {', '.join(SUITES)}")
    entered = [REPORTING, FAILING] + ([] if args.no_peers else [PROFILER, MEMRAY._replace(slow=False)])
    rows = [row(folder, args.device, args.size, entered) for folder in args.folders]
    headers = ["suite", "a plain test", *(each.name for each in entered), "median added"]
    print(tabulate(rows, [*headers, f"tests with over {SLOW_SECONDS} s added"], "github"))
