"""The supervisor's questions to throwaway children: what is here, and does it still work?"""

from __future__ import annotations

import itertools
import signal
import threading
from dataclasses import replace

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.channel import Message
from pytest_e2e_accuracy.isolation.job import Ending, Job
from pytest_e2e_accuracy.isolation.supervisor.dispatcher import Dispatcher

_TRIES_ON_A_CARD = 2


class Prober:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._reports: dict[Case, Message] = {}
        self._warnings: list[str] = []
        self._probe_lock = threading.Lock()
        self._card_lock = threading.Lock()
        self._answers: dict[str, Message] = {}
        self._answer_lock = threading.Lock()

    def report(self, settings: Case, job: Job) -> Message:
        """What `check.probe.probe` says of these settings, or `{"error": message}`."""
        with self._probe_lock:
            if settings not in self._reports:
                report = self._reports[settings] = self._probe(job)
                if "error" not in report:
                    report["warnings"] += self._warnings
                    # Cases come back with the devices that were found.
                    for device, reference in itertools.product(
                        (settings.device, report["device"]),
                        (settings.reference_device, report["reference_device"]),
                    ):
                        found = replace(settings, device=device, reference_device=reference)
                        self._reports[found] = report
            return self._reports[settings]

    def check_card(self, card: int, job: Job) -> Message:
        """Retire the card if the job fails on it. Only the first to find that gets a `cause`."""
        with self._card_lock:
            if self._dispatcher.is_retired(card):
                return {"dead": True}
            for _ in range(_TRIES_ON_A_CARD):
                ending = self._dispatcher.run_aside(job)
                if ending.returned:
                    return {"dead": False}
            self._dispatcher.retire(card)
            return {"dead": True, "cause": ending.cause.partition("\n")[0]}

    def ask_once(self, topic: str, job: Job, spawn: bool) -> Message:
        """The job's `value`, or the `cause` of its having none."""
        with self._answer_lock:
            if topic not in self._answers:
                ending = self._dispatcher.run_aside(job, spawn=spawn)
                cause = "" if ending.returned else f"{ending.cause}\n{ending.output_tail}"
                self._answers[topic] = {"value": ending.value, "cause": cause}
            return self._answers[topic]

    def _probe(self, job: Job) -> Message:
        first = self._dispatcher.run_aside(job)
        if first.signal == signal.SIGKILL:  # From outside, which says nothing about forking.
            first = self._dispatcher.run_aside(job)
        doubt = first.value["doubt"] if first.returned else first.cause
        if not doubt or not self._dispatcher.launcher.forks:
            return _report_of(first)
        second = self._dispatcher.run_aside(job, spawn=True)
        if second.returned and not (first.returned and second.value["doubt"]):
            self._dispatcher.launcher.stop_forking()
            self._warnings.append(
                f"each case starts a new interpreter, which is slow: a forked one failed ({doubt})"
            )
        return _report_of(second)


def _report_of(ending: Ending) -> Message:
    if ending.returned:
        return dict(ending.value)
    return {"error": f"cannot use torch on this machine: {ending.cause}\n{ending.output_tail}"}
