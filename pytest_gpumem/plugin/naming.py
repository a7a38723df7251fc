"""A test's key: its file under the rootdir, and its name there. Node ids change with how pytest is run."""

import os

import pytest


def path_of(node: pytest.Item | pytest.Collector) -> str | None:
    """None for a file outside the rootdir."""
    path, root = str(node.path), os.path.join(node.config.rootpath, "")
    return _storable(path.removeprefix(root).replace(os.sep, "/")) if path.startswith(root) else None


def name_of(item: pytest.Item) -> str:
    names = []
    node: object = item
    while isinstance(node, pytest.Item | pytest.Collector) and not isinstance(
        node, pytest.File | pytest.Session
    ):
        names.append(node.name)
        node = node.parent
    return _storable("::".join(reversed(names)))


def _storable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
