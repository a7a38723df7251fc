"""How much of a suite passes in a dry run, and what that costs beside plain pytest on the CPU.

    cd kornia && python path/to/benchmarks/public_suite.py --out=DIR -- tests --device={device}

A fixed sample runs twice: with no plugin and no GPU, then under `--gpumem-dry-run=h100` with a JSON report.
`{device}` stands for `cpu` and then `cuda`, in pytest's arguments and in `--env`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path


def run(args, device, *options):
    log = args.out / f"{device}.jsonl"
    log.unlink(missing_ok=True)
    paths = [str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONHASHSEED": "0"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment |= dict(each.replace("{device}", device).split("=", 1) for each in args.env)
    command = [sys.executable, "-m", "pytest", "-psuite_sample", "-pno:randomly", "-pno:cacheprovider"]
    command += [f"--sample-size={args.size}", f"--sample-log={log}", *options]
    command += [each.replace("{device}", device) for each in args.arguments]
    with (args.out / f"{device}.log").open("wb") as output:
        subprocess.run(command, env=environment, stdout=output, stderr=output)
    if not log.exists():
        sys.exit(f"No test ran on {device}. See {output.name}")
    return {record["key"]: record for record in map(json.loads, log.read_text("utf-8").splitlines())}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", required=True, type=lambda text: Path(text).resolve(), metavar="DIR")
    parser.add_argument("--size", type=int, default=400, help="of the sample")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("arguments", nargs="+", metavar="ARGUMENT", help="for pytest")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    report = args.out / "report.json"
    plain = run(args, "cpu", "--no-gpumem")
    dry = run(args, "cuda", "--gpumem-dry-run=h100", f"--gpumem-json={report}")
    rows = {test["nodeid"]: test for test in json.loads(report.read_text("utf-8"))["tests"]}

    sample = [key for key, record in plain.items() if record["outcome"] == "passed"]
    judged, others = [], Counter()
    for key in sample:
        record = dry.get(key, {"outcome": "missing", "why": "it was not collected, or the run ended"})
        if record["outcome"] == "passed" and rows.get(record["nodeid"], {}).get("peak") is not None:
            judged.append(key)
        else:
            why = re.sub(r" at \S+:\d+|\d[\d.e+-]*", " _", record.get("why", "not measured"))
            others[f"{record['outcome']}: {' '.join(why.split())[:150]}"] += 1
    theirs = [rows[dry[key]["nodeid"]] for key in judged]
    print(
        f"{len(sample)} of {len(plain)} pass on CPU; {len(judged)} of those pass and are judged in a dry run"
    )
    print(f"  {sum(bool(row['allocations']) for row in theirs)} of them allocate on the GPU")
    doubtful = sum("read-before-peak" in row["note_kinds"] for row in theirs)
    print(f"  {doubtful} read an unknown value before their peak")
    for why, count in others.most_common():
        print(f"{count:5} {why}")
    before, after = (sum(records[key]["seconds"] for key in judged) for records in (plain, dry))
    print(f"CPU time of the judged: {before:.1f} s plain, {after:.1f} s in a dry run, {after / before:.2f}x")


if __name__ == "__main__":
    main()
