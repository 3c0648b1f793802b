"""A run without xdist workers. Each case still has a child process, except under `--pdb`."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_e2e_accuracy.plugin.controller import Controller
from pytest_e2e_accuracy.plugin.debugger import InProcessRunner
from pytest_e2e_accuracy.plugin.execution import Execution, output_stream
from pytest_e2e_accuracy.plugin.runner import Runner
from pytest_e2e_accuracy.plugin.usage import usage_errors


class SingleProcess:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None]:
        yield  # The header comes first: the probe takes a while.
        controller = self._controller
        config, plan = controller.config, controller.plan
        machine = controller.start_machine(workers=1)
        controller.await_probe()
        runner = (InProcessRunner if config.getoption("usepdb", False) else Runner)(
            plan,
            machine,
            controller.ledger.probe,
            controller.root,
            plan.template.source,
            output_stream(config),
        )
        config.pluginmanager.register(Execution(config, runner))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        node_ids = [item.nodeid for item in session.items]
        with usage_errors():
            self._controller.ledger.begin(node_ids, self._controller.collection.all_shards)
