"""`pytest-gpumem dry-run GPU -- COMMAND...`"""

import argparse
import os
import signal
import sys

from pytest_gpumem import dryrun
from pytest_gpumem.errors import GpumemError


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run a command on a CUDA runtime that allocates and doesn't compute, with no GPU"
    parser = commands.add_parser(
        "dry-run", help=summary, description=summary, usage="%(prog)s GPU -- COMMAND..."
    )
    parser.add_argument("gpu", metavar="GPU", help="such as l4, a100 or h100, or h100x2 for two")
    parser.add_argument("program", metavar="COMMAND", nargs=argparse.REMAINDER, help="with its arguments")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Become the command, so that its signals, terminal and exit code are its own."""
    machine = dryrun.parse_machine(args.gpu)
    command = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not command or not command[0]:
        raise GpumemError(
            f"No command to run. Write: pytest-gpumem dry-run {machine.name} -- python train.py"
        )
    environment = dryrun.child_environment(machine)
    print(f"gpumem: dry run of {machine.name}: memory is counted, nothing is computed.", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    # Python ignores these, and the command would inherit that.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        remedy = f"Write: python {command[0]}" if command[0].endswith(".py") else "Check its name and PATH."
        raise GpumemError(f"Can't run {command[0]!r}: {error.strerror}. {remedy}") from None
