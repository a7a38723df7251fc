"""The names by which the plugin's parts find each other's things, and by which a baseline finds its test."""

from os import sep

import pytest

from pytest_gpumem.text_files import storable

REPORT_ATTRIBUTE = "gpumem"
"""Of a teardown report: plain data for the ReportPlugin, which may be on another machine."""

asked_key = pytest.StashKey[bool]()
"""Set on a test for which the fixture was made."""


def gate_failure(text: str) -> BaseException:
    failure = pytest.fail.Exception(text, pytrace=False)
    vars(failure)["by_gpumem"] = True  # a subclass would put its name in pytest's summary
    return failure


def is_gate_failure(error: BaseException | None) -> bool:
    return error is not None and "by_gpumem" in vars(error)


def path_of(node: pytest.Item | pytest.Collector) -> str | None:
    """The test's file under the rootdir, or None outside it. Node ids change with how pytest is run."""
    path, root = str(node.path), str(node.config.rootpath).rstrip(sep) + sep
    return storable(path.removeprefix(root).replace(sep, "/")) if path.startswith(root) else None


def name_of(node: object) -> str:
    """Its name in its file."""
    names = []
    while isinstance(node, pytest.Item | pytest.Collector) and not isinstance(
        node, pytest.File | pytest.Session
    ):
        names.append(node.name)
        node = node.parent
    return storable("::".join(reversed(names)))
