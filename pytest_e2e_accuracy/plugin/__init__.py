"""The pytest side. Every pytest run imports this module, so the rest loads only when asked for."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_e2e_accuracy.plugin import hookspecs
from pytest_e2e_accuracy.plugin.options import arguments, early, table

if TYPE_CHECKING:
    from pytest_e2e_accuracy.plugin.fixture.checking import AccuracyCheck


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    table.add_options(parser)
    if isinstance(config := pluginmanager.get_plugin("pytestconfig"), pytest.Config):
        early.clear_if_parsing_fails(config, parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    early.clear_old_reports(early_config, early_config.known_args_namespace, args)
    arguments.complete_bisect(args)
    with arguments.unjudged_on_error(args):
        yield
    arguments.adopt_dtype(early_config, parser, args)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    # A wrapper, because xdist settles its workers in a `tryfirst` implementation of this hook.
    if not table.asked_for(config):
        return (yield)

    early.refuse_windows()
    from pytest_e2e_accuracy.plugin.activation import run_session

    return (yield from run_session(config))


@pytest.fixture
def e2e_accuracy(request: pytest.FixtureRequest) -> AccuracyCheck:
    """`e2e_accuracy(model, inputs)` fails the test if torch.compile changes the results."""
    from pytest_e2e_accuracy.plugin.fixture.checking import AccuracyCheck

    return AccuracyCheck(request)
