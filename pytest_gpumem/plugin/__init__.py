"""The pytest plugin. The only code that imports pytest.

Every pytest run imports this module, so all that isn't needed by an idle plugin is imported late.
"""

from typing import TYPE_CHECKING

import pytest

from pytest_gpumem.plugin import options
from pytest_gpumem.plugin.activation import Activation, activation_key

if TYPE_CHECKING:
    from pytest_gpumem.api.body import GpumemFixture


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    """A dry run must start before a conftest imports torch."""
    with options.usage_errors():
        options.check_arguments(args, early_config.invocation_params.dir)
        options.start_dry_run(early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gpumem(max_peak=, max_leak=, tolerance=, ignore=): measure this test's GPU memory and hold it "
        "to these budgets; gpumem(False) leaves it alone",
    )
    if not config.getoption("no_gpumem") and not config.getoption("help"):
        activation = config.stash[activation_key] = Activation(config)
        config.pluginmanager.register(activation, "gpumem-activation")
        with options.usage_errors():
            activation.configure()


@pytest.fixture
def gpumem(request: pytest.FixtureRequest) -> "GpumemFixture":
    """Regions, exclusions and growth checks. Asking for this fixture is enough to have a test measured."""
    from pytest_gpumem.plugin.fixture import make_fixture

    return make_fixture(request.node)
