"""Replay public projects' commits against their own unmodified tests, with `--gpumem-against`.

    python benchmarks/history.py CLONES --out=DIR [--only=fix-kornia] [--jobs=2] [-- PYTEST_ARGUMENT ...]

CLONES has a full clone of each project in history.json, under its name there, and is only read. Install
each project's `pip` packages first, but not the project. Delete an entry's report in DIR to run it again.

A fix says in its message that it saves memory, allocations or copies, or ends a leak. It is undone in
`files`, on the commit `on`, and should fail with its `function` named. Its tests were chosen by reading it.

An ordinary commit runs against its parent, and should pass. They are each project's newest commits that
  - are not merges, and don't speak of memory, leaks, allocations or copies;
  - modify one to three library modules, outside the folders that the project has under `leave_out`;
  - change a function in more than its docstring, comments and annotations; and
  - have a test file named after that function's module.
The tests are that file's classes and functions that mention the changed function or its class, or else the
whole file. A commit counts if a changed function is on the stack of some allocation, or the gate fails it.
Those with `after_tuning` were chosen once the rules were fixed. Take that off if a rule changes for them.

At most 16 of an entry's tests run, picked by suite_sample.py. An entry that was tried and could not be used
says why in `not_run`. An alarm may have a `label`, `real`, `in the test` or `not real`, and a `reason`.
Those are model-labelled.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent
SECONDS = 150
FIGURES = ("peak", "unreleased", "allocated", "area")
OF_A_FUNCTION = ("function_peak", "allocated", "per_step")
LEFT_OUT = ["compile", "dynamo", "jit", "script", "onnx", "export", "gradcheck", "ddp", "pretrained"]
OPTIONS = ["-q", "--tb=short", "-oaddopts=", "-pno:randomly", "-pno:cacheprovider", "--gpumem-seed=0"]
OPTIONS += ["-psuite_sample", "--sample-size=16", "-k", f"not ({' or '.join(LEFT_OUT)})"]
ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def name_of(entry):
    kind, commit = ("fix", entry["fix"]) if "fix" in entry else ("ordinary", entry["commit"])
    return f"{kind}-{entry['project']}-{commit[:7]}"


def git(folder, *arguments, given=None):
    command = ["git", "-C", folder, *arguments]
    return subprocess.run(command, input=given, check=True, capture_output=True).stdout


def check_out(entry, clone, tree):
    """Make the working tree, and return the revision to compare it with."""
    git(clone, "clone", "--shared", "--no-checkout", ".", tree)
    git(tree, "checkout", "--detach", entry.get("on") or entry["commit"])
    if "fix" not in entry:
        return f"{entry['commit']}^"
    patch = git(tree, "diff-tree", "--patch", f"{entry['fix']}^", entry["fix"], "--", *entry["files"])
    git(tree, "apply", "--reverse", "--3way", given=patch)
    return "HEAD"


def replay(entry, project, clones, out, extra):
    report, log = (out / f"{name_of(entry)}.{suffix}" for suffix in ("json", "log"))
    if report.exists():
        return
    with TemporaryDirectory() as scratch, log.open("w") as output:
        tree = Path(scratch).resolve() / entry["project"]
        try:
            base = check_out(entry, clones / entry["project"], tree)
        except subprocess.CalledProcessError as error:
            print(error.stderr.decode(errors="replace"), file=output)
            return
        command = [sys.executable, "-m", "pytest", *entry["tests"], *OPTIONS]
        command += shlex.split(f"{project.get('options', '')} {entry.get('options', '')}")
        if not any(each.startswith("--gpumem-dry-run") for each in command):
            command.append("--gpumem-device=cpu")
        command += [f"--gpumem-against={base}", f"--gpumem-json={report}", *extra]
        paths = [tree / project.get("pythonpath", ""), HERE, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | ENVIRONMENT | project.get("env", {})
        environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        print(shlex.join(command), file=output, flush=True)
        with subprocess.Popen(command, cwd=tree, env=environment, stdout=output, stderr=output) as process:
            try:
                process.wait(SECONDS)
            except subprocess.TimeoutExpired:
                process.terminate()  # not killed, so that it stops the base's run too
        print(f"\nexit code {process.returncode}", file=output)


def has_grown(test, figure):
    now, was = test.get(figure), test["baseline"].get(figure)
    return None not in (now, was) and now > was


def judge(entry, out):
    """Return the words that hold for an entry. There are none if no test was compared."""
    report, log = (out / f"{name_of(entry)}.{suffix}" for suffix in ("json", "log"))
    run = json.loads(report.read_text("utf-8")) if report.exists() else {"tests": []}
    tests = run["tests"]
    compared = [test for test in tests if test["baseline"] and test["judged"]]
    code = log.read_text("utf-8", "replace").rpartition("exit code ")[2].strip() if compared else None
    if code not in ("0", "1"):
        return []
    violations = [each for test in tests for each in test["violations"]] if code == "1" else []
    # On an ordinary commit, whatever else the gate fails for is an alarm too.
    is_blocked = "fix" not in entry and (run["failed"] or any(test["problems"] for test in tests))
    alarm = violations or (code == "1" and is_blocked)
    blamed = {each.get("function") for each in violations}
    blamed |= {each["sites"][0]["site"] for each in violations if each["sites"]}
    functions = entry.get("function", [])
    facts = {
        "ran": True,
        "grows": any(has_grown(test, figure) for test in compared for figure in FIGURES),
        "alarm": alarm,
        "named": blamed.intersection([functions] if isinstance(functions, str) else functions),
        "by the test": any(each["figure"] not in OF_A_FUNCTION for each in violations),
        "by the peak": any(each["figure"] == "peak" for each in violations),
        "other failure": code == "1" and not alarm,
        entry.get("label", "unlabelled"): alarm and "fix" not in entry,
    }
    return [word for word, holds in facts.items() if holds]


def print_rates(title, verdicts, rows):
    counts = Counter(word for verdict in verdicts for word in verdict)
    print(f"\n{title}: {len(verdicts)}")
    for word, text in rows.items() if verdicts else ():
        print(f"  {counts[word]:4} {counts[word] / len(verdicts):6.1%}  {text}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clones", type=lambda text: Path(text).resolve(), metavar="CLONES")
    parser.add_argument("--out", required=True, type=lambda text: Path(text).resolve(), metavar="DIR")
    parser.add_argument("--only", action="append", metavar="TEXT", help="in the name KIND-PROJECT-COMMIT")
    parser.add_argument("--jobs", type=int, default=1, metavar="N")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, extra = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    args.out.mkdir(parents=True, exist_ok=True)
    history = json.loads((HERE / "history.json").read_text("utf-8"))
    entries = history["fixes"] + history["ordinary"]
    entries = [entry for entry in entries if any(text in name_of(entry) for text in args.only or [""])]

    def verdict_of(entry):
        if "not_run" in entry:
            return []
        replay(entry, history["projects"][entry["project"]], args.clones, args.out, extra)
        return judge(entry, args.out)

    fixes, ordinary, after_tuning = [], [], []
    with ThreadPoolExecutor(args.jobs) as pool:
        for entry, verdict in zip(entries, pool.map(verdict_of, entries), strict=True):
            text = ", ".join(verdict) or f"not run: {entry.get('not_run', 'FAILED, see its log')}"
            print(f"{name_of(entry):42}{text}", flush=True)
            if verdict:
                (fixes if "fix" in entry else ordinary).append(verdict)
                if entry.get("after_tuning"):
                    after_tuning.append(verdict)

    rows = {"alarm": "caught", "named": "caught, with the function named"}
    rows["by the test"] = "caught by the test's own figures"
    rows["by the peak"] = "caught by the test's peak alone"
    print_rates("Fixes undone", fixes, rows)
    growing = [verdict for verdict in fixes if "grows" in verdict]
    print_rates("Of those, fixes that make a test allocate more or keep memory longer", growing, rows)
    rows = {"alarm": "alarm", "real": "alarm, real growth", "not real": "alarm, no real growth"}
    rows["in the test"] = "alarm, the commit made the test itself need more"
    rows |= {"unlabelled": "alarm, no label", "by the test": "alarm by the test's own figures"}
    rows["other failure"] = "exit 1 with no alarm, since a test fails by itself"
    print_rates("Ordinary commits", ordinary, rows)
    print_rates("Of those, commits that the rules were not tuned on", after_tuning, rows)
    print(f"\nNot run: {len(entries) - len(fixes) - len(ordinary)}")


if __name__ == "__main__":
    main()
