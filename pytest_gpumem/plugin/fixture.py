"""Tie the `gpumem` fixture to its test's body."""

from typing import NoReturn

import pytest

from pytest_gpumem.api.body import Body, GpumemFixture
from pytest_gpumem.errors import GpumemError
from pytest_gpumem.plugin.activation import activation_key, asked_key
from pytest_gpumem.plugin.markers import read_markers

body_key = pytest.StashKey[Body]()
"""On a measured test, while its body runs."""


def make_fixture(item: pytest.Item) -> GpumemFixture:
    activation = item.config.stash.get(activation_key, None)
    item.stash[asked_key] = True

    def body() -> Body | None:
        if activation is None or read_markers(item).wanted is False:
            return None
        found = item.stash.get(body_key, None)
        if found is None:
            raise GpumemError(
                "The gpumem fixture works only in the body of a measured test. Use it there, and not in a "
                "fixture's set-up or teardown; and take it as an argument, or mark the test."
            )
        return found

    return GpumemFixture(body, _skip, lenient=activation is not None and activation.settings().policy.warn)


def _skip() -> NoReturn:
    pytest.skip("this test reads a figure, and gpumem is off for it")
