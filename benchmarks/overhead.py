"""What the gate costs, beside its peers: `python benchmarks/overhead.py`.

Each figure is the time of pytest's test loop over that of plain pytest, the best of several rounds in
which the contenders take turns. With no GPU this is a dry run, where kernels cost nothing: the worst case.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import workloads
from tabulate import tabulate

from pytest_gpumem import dryrun
from pytest_gpumem.capture.hardware import find_gpu, torch_version
from pytest_gpumem.sizes import format_size


class Contender(NamedTuple):
    name: str
    arguments: tuple = ()
    peer: str = ""
    needs: str = "torch"
    """A module without which it is left out."""
    slow: bool = False


PLAIN = Contender("plain")
GATE = Contender("--gpumem", ("-p", "gpumem", "--gpumem"))
REPORTING = Contender("with JSON", (*GATE.arguments, "--gpumem-json=report.json"))
PROFILER = Contender("torch.profiler", peer="profiler", slow=True)
MEMRAY = Contender(
    "pytest-memray", ("-p", "memray", "--memray", "--hide-memray-summary"), needs="memray", slow=True
)
LEAK_CHECK = Contender("torch's leak check", peer="leak-check", needs="expecttest", slow=True)
CONTENDERS = (GATE, REPORTING, PROFILER, MEMRAY, LEAK_CHECK)


def run(folder, contender, device, *arguments):
    environment = (
        os.environ
        if device == "cpu" or find_gpu()
        else dryrun.child_environment(dryrun.parse_machine("h100"))
    )
    settings = {
        "DEVICE": device,
        "PEER": contender.peer,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(Path(__file__).resolve().parent),
    }
    ours = [f"--gpumem-device={device}"] * ("gpumem" in contender.arguments)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "stopwatch",
        *contender.arguments,
        *ours,
        *arguments,
    ]
    done = subprocess.run(
        command, cwd=folder, env={**environment, **settings}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{contender.name} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return json.loads(Path(folder, "stopwatch.json").read_text())


def seconds_a_test(make_source, count, device, contenders, rounds):
    """The slow ones get a tenth of the tests, and one round."""
    with tempfile.TemporaryDirectory() as folder:
        suite, best = Path(folder, "test_suite.py"), {}
        suite.write_text(make_source(count))
        run(folder, GATE, device, "--gpumem-update")
        for turn in range(rounds):
            for contender in (PLAIN, *contenders):
                if importlib.util.find_spec(contender.needs) and not (turn and contender.slow):
                    tests = max(count // 10, 4) if contender.slow else count
                    suite.write_text(make_source(tests))
                    seconds = run(folder, contender, device)["loop"] / tests
                    best[contender] = min(seconds, best.get(contender, seconds))
        return best


def table(rounds):
    ours, on_cpu = (GATE, REPORTING), (GATE, PROFILER)
    rows = [
        ("small tests", workloads.small_tests, 2000, "cuda", CONTENDERS),
        ("  beside 1 tensor", lambda n: workloads.small_tests_beside(1, n), 2000, "cuda", (GATE,)),
        ("  beside 5,000 tensors", lambda n: workloads.small_tests_beside(5000, n), 2000, "cuda", (GATE,)),
        ("training", workloads.training, 20, "cuda", CONTENDERS),
        ("  model in a fixture", lambda n: workloads.training(n, model_in_fixture=True), 20, "cuda", ours),
        ("no GPU work", workloads.no_gpu_work, 5000, "cuda", (GATE,)),
        ("small tests, CPU", workloads.small_tests, 1000, "cpu", on_cpu),
        ("training, CPU", workloads.training, 10, "cpu", on_cpu),
    ]
    cells = []
    for name, *workload in rows:
        best = seconds_a_test(*workload, rounds)
        ratios = [f"{best[each] / best[PLAIN]:.2f}x" if each in best else "" for each in CONTENDERS]
        cells.append(
            [name, f"{best[PLAIN] * 1e3:.2f} ms", f"{(best[GATE] - best[PLAIN]) * 1e3:.2f} ms", *ratios]
        )
        print(*cells[-1], sep="  ", file=sys.stderr)
    print(
        tabulate(cells, ["workload", "a plain test", "we add", *(each.name for each in CONTENDERS)], "github")
    )


def long_test(count=3_000_000):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_suite.py").write_text(workloads.many_allocations(count))
        plain, gated = run(folder, PLAIN, "cuda"), run(folder, REPORTING, "cuda")
        (test,) = json.loads(Path(folder, "report.json").read_text())["tests"]
    exact = (test["peak"], test["unreleased"], test["allocations"]) == (1_000_008, 8, count)
    print(
        f"{count:,} allocations in one test: {'exact' if exact else 'WRONG'}, {gated['loop'] / plain['loop']:.1f}x, "
        f"{format_size(gated['host_memory'])} of host memory (plain: {format_size(plain['host_memory'])})"
    )


def many_tests():
    from pytest_gpumem.gate.baselines.store import Store
    from pytest_gpumem.gate.changes import updated
    from pytest_gpumem.report.saved import read_report

    for count in (2500, 5000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_suite.py").write_text(workloads.small_tests(count))
            run(folder, REPORTING, "cuda", "--gpumem-update")
            plain, gated = run(folder, PLAIN, "cuda"), run(folder, GATE, "cuda")
            report = read_report(Path(folder, "report.json"))
            for test in report.tests:
                test.peak *= 100
            start = time.perf_counter()
            Store(Path(folder, "baselines")).record([report], updated)
            seconds = time.perf_counter() - start
        print(
            f"{count:,} tests: {gated['loop']:.1f} s, {format_size(gated['host_memory'] - plain['host_memory'])} "
            f"more host memory; reading and rewriting their baselines {seconds:.2f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["table", "long-test", "many-tests"])
    args = parser.parse_args()
    print(f"torch {torch_version()} on {find_gpu().name if find_gpu() else 'a dry run of an H100'}")
    parts = {"table": lambda: table(args.rounds), "long-test": long_test, "many-tests": many_tests}
    for part in [args.only] if args.only else parts:
        parts[part]()
