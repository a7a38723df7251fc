import json
from itertools import count
from typing import NamedTuple

import pytest

from pytest_gpumem.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def saved(tmp_path):
    """Saves bytes under a name that says nothing of their format."""
    numbers = count()

    def save(content):
        path = tmp_path / f"recording-{next(numbers)}"
        path.write_bytes(content)
        return path

    return save


@pytest.fixture
def command(capsys, saved):
    """Runs the command line. An argument of bytes stands for a file with that content."""

    def run(*arguments):
        code = main([str(saved(word) if isinstance(word, bytes) else word) for word in arguments])
        return Outcome(code, *capsys.readouterr())

    return run
