"""A run without xdist workers. Each case still has a child process, except under `--pdb`."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_e2e_accuracy.plugin.controller.session import Controller
from pytest_e2e_accuracy.plugin.options.usage import usage_errors
from pytest_e2e_accuracy.plugin.worker.case_runner import CaseRunner
from pytest_e2e_accuracy.plugin.worker.debugger import InProcessRunner
from pytest_e2e_accuracy.plugin.worker.execution import Execution, output_stream


class SingleProcess:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None]:
        yield  # The header comes first: the probe takes a while.
        controller = self._controller
        config, spec = controller.config, controller.spec
        machine = controller.start_machine(workers=1)
        controller.await_probe()
        runner = (InProcessRunner if config.getoption("usepdb", False) else CaseRunner)(
            spec,
            machine,
            controller.ledger.probe,
            controller.root,
            spec.template.source,
            output_stream(config),
        )
        config.pluginmanager.register(Execution(config, runner))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        node_ids = [item.nodeid for item in session.items]
        with usage_errors():
            self._controller.ledger.begin(node_ids, self._controller.collection.all_shards)
