"""Runs the jobs of one machine, each in its client's thread, as memory allows."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.channel import Channel, Message, readable
from pytest_e2e_accuracy.isolation.job import Circumstances, Ending, Job
from pytest_e2e_accuracy.isolation.scheduling.admission import Admission
from pytest_e2e_accuracy.isolation.scheduling.idle import IdleClock, Load
from pytest_e2e_accuracy.isolation.scheduling.peaks import Peaks, interpreter_bytes
from pytest_e2e_accuracy.isolation.scheduling.ticket import Ticket
from pytest_e2e_accuracy.isolation.supervisor.kernel_cache import KernelCache
from pytest_e2e_accuracy.isolation.supervisor.launcher import Launcher
from pytest_e2e_accuracy.isolation.system import processes
from pytest_e2e_accuracy.isolation.system.limits import Limits, usable_cores, usable_memory
from pytest_e2e_accuracy.isolation.system.scratch import Scratch, cache_variables, private_temp
from pytest_e2e_accuracy.result import Attempt
from pytest_e2e_accuracy.supervision import Holding


class Dispatcher:
    def __init__(self, scratch: Scratch, limits: Limits) -> None:
        self.launcher = Launcher(scratch)
        self._scratch = scratch
        self._limits = limits
        self._memory = usable_memory()
        self._admission = Admission(usable_cores(), self._memory, limits.cases_per_card)
        self._clock = IdleClock(self._admission)
        self._peaks = Peaks(limits.recorded_peaks)
        self._kernels = KernelCache(scratch, Path(limits.cache_dir) if limits.cache_dir else None)
        self._changed = threading.Condition()
        self._asking: dict[Ticket, Channel] = {}

    def ticket(self, cards: dict[int, int]) -> Ticket:
        cap = self._limits.card_memory
        return Ticket({card: min(size, cap or size) for card, size in cards.items()})

    def expect(self, unfinished: int) -> None:
        with self._admitting() as admission:
            admission.expected = unfinished

    def load(self) -> Load:
        with self._admitting():
            return self._clock.load()

    def is_retired(self, card: int) -> bool:
        return card in self._admission.retired

    def retire(self, card: int) -> None:
        with self._admitting() as admission:
            admission.retired.add(card)

    def run_aside(self, job: Job, *, spawn: bool = False) -> Ending:
        """Run a small job of our own at once, past the queue."""
        try:
            with (
                self._folders(job, self._scratch.root / "probe-kernels") as job,
                self.launcher.child(job, spawn=spawn) as child,
            ):
                return child.watch(job, on_message=lambda message: None)
        except OSError as error:
            return Ending(error=f"no process could be started: {error}")

    def run(
        self,
        job: Job,
        ticket: Ticket,
        client: Channel,
        *,
        case: Case | None,
        fresh_cache: bool,
        on_output: Callable[[bytes], None] | None,
    ) -> tuple[Ending, Circumstances]:
        """`case` is given if the job checks it, so that its memory can be learnt."""
        began, oom_kills, cache_suspect = time.monotonic(), 0, False
        try:
            self._wait_for_seat(ticket, client)
            queued, oom_kills = time.monotonic() - began, processes.oom_kills()
            if not ticket.seated:
                return Ending(error="not run: every card is retired"), Circumstances()
            with self._kernels.use(fresh=fresh_cache) as kernels:
                with self._folders(job, kernels.folder) as job:
                    ending = self._supervise(job, ticket, client, case, on_output)
                kernels.suspect |= self._scratch.is_nearly_full()
                cache_suspect = kernels.suspect
                kernels.suspect |= ending.left_processes and not ending.returned
            ending = replace(ending, waiting=ending.waiting + queued)
        except OSError as error:
            ending = Ending(error=f"no process could be started: {error}")
        finally:
            with self._admitting() as admission:
                self._asking.pop(ticket, None)
                admission.leave(ticket)
        return ending, Circumstances(
            card=ticket.card,
            shared_card=ticket.shared_card,
            shared_machine=ticket.shared_machine,
            neighbour_hung=ticket.neighbour_hung,
            kernel_killed_for_memory=processes.oom_kills() > oom_kills,
            cache_suspect=cache_suspect,
        )

    def _wait_for_seat(self, ticket: Ticket, client: Channel) -> None:
        with self._admitting() as admission:
            admission.enter(ticket)
        with self._changed:
            while not (ticket.seated or ticket.refused or readable([client.fileno()], 0)):
                self._changed.wait(0.5)

    def _supervise(
        self,
        job: Job,
        ticket: Ticket,
        client: Channel,
        case: Case | None,
        on_output: Callable[[bytes], None] | None,
    ) -> Ending:
        share = {
            "card": ticket.card,
            "card_memory": None if ticket.card is None else ticket.cards[ticket.card],
            "host_memory": self._memory,
            "measured": self._peaks.of(case) if case else {},
        }
        job = replace(job, supervision={**job.supervision, **share})
        with self.launcher.child(job) as child:

            def on_message(message: Message) -> None:
                if message["kind"] == "resumed":
                    client.send({"admitted": True})
                with self._admitting():
                    self._asking[ticket] = child.channel
                    self._handle(message, ticket)

            ending = child.watch(job, on_message, on_output, client)
        with self._admitting() as admission:
            self._clock.busy += ending.cpu_seconds
            if ending.timed_out:
                admission.report_hang(ticket)
        if case and ending.returned:
            attempt = Attempt.from_json(ending.value)
            peak_memory = {**attempt.peak_memory, "host": ending.peak_memory}
            self._peaks.learn(case, replace(attempt, peak_memory=peak_memory))
        return ending

    def _handle(self, message: Message, ticket: Ticket) -> None:
        admission = self._admission
        match message["kind"]:
            case "admit":
                host_bytes = interpreter_bytes(ticket.card is not None) + message["host_bytes"]
                admission.admit(ticket, host_bytes, message["card_bytes"])
            case "reserve":
                holding = Holding(*message["holding"])
                admission.reserve(ticket, message["wanted"], message["least"], holding)
            case "release":
                admission.release(ticket, Holding(*message["holding"]))
            case "cores":
                self._asking[ticket].send({"cores": admission.widen(ticket)})

    @contextlib.contextmanager
    def _admitting(self) -> Iterator[Admission]:
        """Change the admission's state, then wake whoever may go on because of it."""
        with self._changed:
            self._clock.tick(time.monotonic())
            yield self._admission
            for ticket in self._admission.advance():
                self._asking[ticket].send({"cores": ticket.threads, "grant": ticket.grant})
            self._clock.tick(time.monotonic())
            self._changed.notify_all()

    @contextlib.contextmanager
    def _folders(self, job: Job, kernels: Path) -> Iterator[Job]:
        with private_temp(self._scratch.shared_temp) as temp:
            variables = {"TMPDIR": str(temp), **cache_variables(kernels)}
            yield replace(job, environ={**job.environ, **variables})
