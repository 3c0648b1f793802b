"""The controller's side of a run on xdist workers."""

from __future__ import annotations

import pickle
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pytest

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.scheduling.order import Demand, Order
from pytest_e2e_accuracy.isolation.scheduling.peaks import Peaks
from pytest_e2e_accuracy.isolation.system.limits import usable_cores, usable_memory, workers_for
from pytest_e2e_accuracy.plugin.controller.progress import say
from pytest_e2e_accuracy.plugin.controller.session import Controller
from pytest_e2e_accuracy.plugin.options.table import BRIEFING
from pytest_e2e_accuracy.plugin.options.usage import usage_errors
from pytest_e2e_accuracy.plugin.worker import artifacts, reruns
from pytest_e2e_accuracy.plugin.xdist import transport
from pytest_e2e_accuracy.plugin.xdist.briefing import LIFELINE, Briefing, Greeting, suite_files
from pytest_e2e_accuracy.plugin.xdist.last_failed import LastFailed
from pytest_e2e_accuracy.plugin.xdist.scheduler import Node, OneAtATime

# These may come from an ini file or the environment, which a remote worker does not have.
_FORWARDED_OPTIONS = ("keyword", "markexpr", "deselect")
_TRIES_TO_REPLACE = 2


class Distribution:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._ledger = controller.ledger
        self._workers = 0
        self._all_are_local = False
        self._lifelines: dict[Node, Any] = {}
        self._collected: set[str] | None = None
        self._reason_to_fail = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        self._workers = self._controller.progress.workers = len(specs)
        self._all_are_local = all(map(_is_local, specs))
        cores = usable_cores()
        if self._all_are_local and self._workers <= workers_for(cores, may_wait=True):
            self._controller.progress.forecast.cores = cores
        if local := sum(map(_is_local, specs)):
            self._controller.start_machine(local)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        self._controller.await_probe()

    def pytest_configure_node(self, node: Node) -> None:
        controller, spec = self._controller, node.gateway.spec
        local = _is_local(spec)
        # Workers with one id share a fork server, which has one Python and sees one set of cards.
        set_up = f" {spec.python} {spec.env}" if spec.python or spec.env else ""
        options = {name: controller.config.getoption(name) for name in _FORWARDED_OPTIONS}
        briefing = Briefing(
            spec=controller.spec,
            finished=controller.collection.finished,
            run_id=controller.run_id + set_up,
            limits=controller.limits,
            root=controller.root,
            is_remote=not local,
            suite_files={} if local else suite_files(controller.spec.template.source),
            pytest_options={**options, **reruns.options_for_workers(controller.config)},
            last_failed=None if local else LastFailed.of(controller.config),
        )
        node.workerinput[BRIEFING] = pickle.dumps(briefing)
        node.workerinput[LIFELINE] = self._lifelines[node] = node.gateway.newchannel()

    @pytest.hookimpl(tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config) -> OneAtATime | None:
        controller = self._controller
        if controller.spec.has_own_tests or config.option.dist != "load":
            return None
        order, device = Order(self._workers), controller.spec.template.device
        if self._all_are_local:  # Only this machine's memory is known here.
            probe, cap = self._ledger.probe, controller.limits.card_memory
            cards = [min(size, cap or size) for _, size in probe.cards]
            order, device = Order(self._workers, usable_memory(), cards), probe.device
        peaks = Peaks(controller.history.peaks)

        def demand(case_id: str) -> Demand:
            if config.getoption("failedfirst", False):  # Then the given order stands.
                return Demand(0.0)
            case = replace(controller.spec.cases[case_id], device=device)
            return order.demand(case, controller.history.estimate(case_id), peaks)

        has_result = self._ledger.results.__contains__
        scheduler = OneAtATime(config, self._workers, order, demand, has_result)
        controller.progress.forecast.kept_for_the_end = scheduler.kept_for_the_end
        scheduler.on_held_back = controller.progress.held_back.note
        return scheduler

    @usage_errors()
    def pytest_xdist_node_collection_finished(self, node: Node, ids: Sequence[str]) -> None:
        try:
            self._admit(node, ids)
        except InputError as error:
            if not self._under_way:
                raise
            self._go_on_without(node, error)
            node.shutdown()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        case = self._controller.spec.cases.get(report.nodeid)
        node = getattr(report, "node", None)
        if not (case and node) or _is_local(node.gateway.spec):
            return
        if report.when == "setup" and not getattr(report, "rerun", 0):
            artifacts.clear(self._controller.root, case)
        with suppress(OSError):  # On a full disk the result matters more than its evidence.
            transport.take_evidence(report, artifacts.case_folder(self._controller.root, case))

    def pytest_testnodedown(self, node: Node) -> None:
        self._reason_to_fail = self._reason_to_fail or getattr(node, "workeroutput", {}).get(
            "shouldfail", ""
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_handlecrashitem(self, crashitem: str) -> bool | None:
        # Keeps pytest-rerunfailures from moving the case to a worker that lacks its attempts.
        return True if crashitem in self._controller.spec.cases else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        from xdist.dsession import Interrupted

        self._survive_failed_replacements()
        try:
            return (yield)
        except Interrupted:
            # xdist makes -x an interruption, but the user may never have asked for workers.
            if reason := session.shouldfail or self._reason_to_fail:
                session.shouldfail = reason
                raise session.Failed(reason) from None
            raise
        except RuntimeError:
            if not self._xdist.session_finished:
                raise
            session.shouldfail = "no worker is left"
            raise session.Failed(session.shouldfail) from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        # xdist would wait ten seconds for a busy worker.
        for lifeline in self._lifelines.values():
            with suppress(OSError):
                lifeline.close()

    @property
    def _xdist(self) -> Any:
        return self._controller.config.pluginmanager.get_plugin("dsession")

    @property
    def _under_way(self) -> bool:
        """Until then xdist waits for every worker, and a bad one has cost nothing."""
        return bool(self._xdist.sched.collection_is_completed)

    def _admit(self, node: Node, ids: Sequence[str]) -> None:
        greeting: Greeting = pickle.loads(self._lifelines[node].receive())
        name = node.gateway.id
        if greeting.probe is None:
            raise InputError(f"on worker {name}: {greeting.error}")
        self._controller.meet(name, greeting.probe)
        if self._collected is None:
            self._collected = set(ids)
            self._ledger.begin(ids, greeting.all_shards)
        elif odd := self._collected ^ set(ids):
            raise InputError(f"worker {name} and the others disagree on selecting {min(odd)}")

    def _survive_failed_replacements(self) -> None:
        """xdist ends the whole run if it cannot replace a worker, as when its machine is down."""
        replace = getattr(self._xdist, "_clone_node", None)
        if replace is None:
            return

        def try_to_replace(node: Node) -> None:
            for _ in range(_TRIES_TO_REPLACE):
                try:
                    replace(node)
                except Exception as error:
                    if not self._under_way:
                        raise
                    cause = f"{type(error).__name__}: {error}"
                else:
                    return
            self._go_on_without(node, f"none could be started in its place: {cause}")

        self._xdist._clone_node = try_to_replace

    def _go_on_without(self, node: Node, cause: object) -> None:
        line = f"warning: going on without worker {node.gateway.id}: {cause}"
        say(self._controller.config, line, yellow=True)


def _is_local(spec: Any) -> bool:
    """Whether the worker has the controller's folder, Python and environment."""
    return bool(spec.popen) and not (spec.chdir or spec.via or spec.python or spec.env)
