"""The `pytest-gpumem` command. Exit 0 is fine, 1 means that the gate failed, 2 is bad input or usage."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from pytest_gpumem.errors import GpumemError


def main(argv: Sequence[str] | None = None) -> int:
    from pytest_gpumem.cli import dry_run, reports, traces

    parser = argparse.ArgumentParser(
        prog="pytest-gpumem", description="Accept and render gpumem reports, and analyse recorded traces."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for group in (reports, traces, dry_run):
        group.register(commands)
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names in files can be in any script
    try:
        code: int = args.run(args)
        sys.stdout.flush()
    except GpumemError as error:
        print(f"pytest-gpumem: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    return code
