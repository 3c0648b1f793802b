"""An xdist worker's side of the run."""

from __future__ import annotations

import pickle
import signal
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.client.machine import Probe
from pytest_e2e_accuracy.plugin.controller.signals import drop_outer_frames
from pytest_e2e_accuracy.plugin.options.table import BRIEFING
from pytest_e2e_accuracy.plugin.worker.case_runner import CaseRunner, attach
from pytest_e2e_accuracy.plugin.worker.collection import Collection
from pytest_e2e_accuracy.plugin.worker.execution import Execution, output_stream
from pytest_e2e_accuracy.plugin.worker.reruns import keep_counts_on_this_machine
from pytest_e2e_accuracy.plugin.xdist.briefing import LIFELINE, Briefing, Greeting, place_suite
from pytest_e2e_accuracy.plugin.xdist.scheduler import SecondCopies


class Worker:
    def __init__(self, config: pytest.Config) -> None:
        workerinput = vars(config)["workerinput"]
        self._config = config
        self._briefing: Briefing = pickle.loads(workerinput[BRIEFING])
        self._lifeline = workerinput[LIFELINE]
        self._probe: Probe | None = None
        self._remote = self._briefing.is_remote
        self._error = ""
        self._busy = False
        self._resources = ExitStack()
        self._collection = Collection(self._briefing.spec)
        self._collection.finished = self._briefing.finished

        vars(config.option).update({k: v for k, v in self._briefing.pytest_options.items() if v})
        capped = config.getoption("max_suite_reruns", None) is not None
        if self._remote or not (self._briefing.spec.has_own_tests or capped):
            keep_counts_on_this_machine(config)
        if self._briefing.last_failed:
            self._briefing.last_failed.take_over(config)
        config.add_cleanup(self._resources.close)
        config.pluginmanager.register(self._collection)
        config.pluginmanager.register(SecondCopies())

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        self._stop_with_the_controller()
        try:
            runner = self._runner()
        except InputError as error:
            self._probe, self._error = None, str(error)
        else:
            controller_root = self._briefing.root if self._remote else None
            self._config.pluginmanager.register(Execution(self._config, runner, controller_root))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        greeting = Greeting(self._probe, self._error, self._collection.all_shards)
        self._lifeline.send(pickle.dumps(greeting))

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._busy = False
        drop_outer_frames(self._config, excinfo)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._busy = False
        self._resources.close()

    def _runner(self) -> CaseRunner:
        briefing, spec = self._briefing, self._briefing.spec
        root, source = briefing.root, spec.template.source
        if self._remote:
            scratch = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="e2e-"))
            root = Path(scratch, "artifacts")
            source = place_suite(source, briefing.suite_files, Path(scratch, "suite"))
        machine = attach(self._config, briefing.run_id, briefing.limits, owner=False)
        self._resources.callback(machine.close)
        self._probe = machine.probe(spec.template)
        return CaseRunner(spec, machine, self._probe, root, source, output_stream(self._config))

    def _stop_with_the_controller(self) -> None:
        """Interrupt the main thread when the controller stops the run, or is killed."""
        if threading.current_thread() is not threading.main_thread():
            return
        main_thread = threading.get_ident()

        def interrupt(_: None) -> None:
            if self._busy:
                signal.pthread_kill(main_thread, signal.SIGINT)

        # A job that a shell starts in the background inherits an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._busy = True
        self._lifeline.setcallback(interrupt, endmarker=None)
