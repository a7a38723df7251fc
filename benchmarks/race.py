"""Run one suite under several contenders at once, each in a pytest of its own, taking turns."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from pytest_gpumem import dryrun
from pytest_gpumem.capture.hardware import find_gpu


class Contender(NamedTuple):
    name: str
    arguments: tuple = ()
    peer: str = ""
    needs: str = "torch"
    """A module without which it is left out."""
    slow: bool = False
    """It runs one test in a turn, and not many."""


class Timing(NamedTuple):
    seconds: dict
    """By node id."""
    failed: list
    host_memory: int
    folder: Path

    @property
    def seconds_a_test(self):
        return sum(self.seconds.values()) / len(self.seconds)


class Checkout(NamedTuple):
    """Someone else's suite, to race in place of generated source."""

    folder: Path
    arguments: tuple
    environment: dict


def race(folder, source, device, contenders, tests_a_turn=1, turns=None):
    """Each works in a subfolder, with a copy of `folder`'s baselines. `turns` is for the slow ones."""
    entered = [contender for contender in contenders if importlib.util.find_spec(contender.needs)]
    runs = {each: _start(folder, source, device, each, tests_a_turn, turns) for each in entered}
    waiting = [channel for _, channel, _ in runs.values() if channel.recv(1)]
    while waiting:
        waiting = [channel for channel in waiting if channel.send(b".") and channel.recv(1)]
    timings = {}
    for contender, (process, channel, place) in runs.items():
        channel.close()
        if process.wait() > isinstance(source, Checkout):  # some of a real suite's tests fail by themselves
            sys.exit(f"{contender.name} failed:\n{(place / 'output.txt').read_text()[-3000:]}")
        watch = json.loads((place / "stopwatch.json").read_text())
        timings[contender] = Timing(watch["seconds"], watch["failed"], watch["host_memory"], place)
    return timings


def _start(folder, source, device, contender, tests_a_turn, turns):
    place = Path(folder, contender.name.replace(" ", "-").strip("-"))
    place.mkdir()
    checkout = source if isinstance(source, Checkout) else Checkout(place, (), {})
    if checkout is not source:
        (place / "pytest.ini").touch()
        (place / "test_suite.py").write_text(source(turns if contender.slow else None))
    if Path(folder, "baselines").exists():
        shutil.copytree(Path(folder, "baselines"), place / "baselines")
    ours, theirs = socket.socketpair()
    real = device == "cpu" or find_gpu()
    values = None if checkout is source else 0
    environment = dict(os.environ) if real else dryrun.child_environment(dryrun.parse_machine("h100"), values)
    environment.update(checkout.environment)
    environment.update(
        DEVICE=device,
        PEER=contender.peer,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PYTHONPATH=os.pathsep.join(
            filter(None, [str(Path(__file__).resolve().parent), environment.get("PYTHONPATH")])
        ),
        STOPWATCH=str(place / "stopwatch.json"),
        TESTS_A_TURN=str(1 if contender.slow else tests_a_turn),
        TURN_SOCKET=str(theirs.fileno()),
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "stopwatch", *contender.arguments]
    own = [f"--gpumem-device={device}", f"--gpumem-baselines={place / 'baselines'}"]
    command[4:4] = own * ("gpumem" in contender.arguments)  # a contender's own come later, and win
    command = [each.replace("{place}", str(place)) for each in [*command, *checkout.arguments]]
    with theirs, (place / "output.txt").open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=checkout.folder,
            env=environment,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
        )
    return process, ours, place
