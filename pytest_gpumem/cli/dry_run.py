"""`pytest-gpumem dry-run GPU [--values=SIZE] [--world-size=N] -- COMMAND...`"""

import argparse
import os
import signal
import sys
import time

from pytest_gpumem import dryrun
from pytest_gpumem.cli.arguments import DRY_RUN_USAGE, add_arguments_after_gpu
from pytest_gpumem.dryrun import summary, values, world
from pytest_gpumem.errors import GpumemError, about
from pytest_gpumem.sizes import format_size, parse_size

_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}


def _as_rank_zero(machine: dryrun.Machine, text: str, command: list[str]) -> dict[str, str]:
    with about("--world-size"):
        size = world.parse_size(text)
    if _LAUNCHERS.intersection(map(os.path.basename, command[:3])):
        raise GpumemError(
            f"One process stands for all {size} ranks, so it needs no launcher. "
            f"Write: dry-run {machine.name} --world-size={size} -- python train.py"
        )
    return world.settings(machine, size)


def run(args: argparse.Namespace) -> int:
    """Become the command, so that its signals, terminal and exit code are its own."""
    machine = dryrun.parse_machine(args.gpu)
    command = args.program
    # argparse takes options that follow the GPU for a part of the command.
    if command and command[0].startswith("-") and command[0] != "--":
        parser = argparse.ArgumentParser(prog="pytest-gpumem dry-run GPU")
        add_arguments_after_gpu(parser)
        args, unknown = parser.parse_known_args(command, args)
        if unknown:
            raise GpumemError(f"unknown option {unknown[0]}. Write: dry-run {DRY_RUN_USAGE}")
        command = args.program
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        raise GpumemError(
            f"No command to run. Write: pytest-gpumem dry-run {machine.name} -- python train.py"
        )
    ranks = {} if args.world_size is None else _as_rank_zero(machine, args.world_size, command)
    environment = dryrun.child_environment(machine, None if args.values is None else parse_size(args.values))
    environment.update({**ranks, summary.VARIABLE: str(time.time_ns())})
    budget, lack = int(environment[values.BUDGET_VARIABLE]), environment[values.LACK_VARIABLE]
    computed = f"values are computed within {format_size(budget)}." if budget else "nothing is computed."
    print(f"gpumem: dry run of {machine.name}: memory is counted, and {computed}", file=sys.stderr)
    if lack:
        print(f"gpumem: {values.NO_VALUES}{lack}", file=sys.stderr)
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
