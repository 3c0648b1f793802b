"""A night on a fake machine. Order, admission, sizing and turns are the code that ships."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.night.clock import Clock, Task
from benchmarks.night.recording import MIB, Night, Recorded, unsized
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.hardware import sizing
from pytest_e2e_accuracy.checker.hardware.thread_stacks import WORTH_A_SHARE
from pytest_e2e_accuracy.checker.hardware.turns import OFF_CARD, Turns
from pytest_e2e_accuracy.isolation.scheduling.admission import Admission
from pytest_e2e_accuracy.isolation.scheduling.idle import IdleClock
from pytest_e2e_accuracy.isolation.scheduling.order import Order
from pytest_e2e_accuracy.isolation.scheduling.peaks import Peaks, interpreter_bytes
from pytest_e2e_accuracy.isolation.scheduling.ticket import Alone, Ticket
from pytest_e2e_accuracy.isolation.system.limits import workers_for
from pytest_e2e_accuracy.plugin.xdist.scheduler import OneAtATime
from pytest_e2e_accuracy.result import PROOF_STAGES, Stage
from pytest_e2e_accuracy.selection.durations import load_durations
from pytest_e2e_accuracy.suites.workload import Footprint
from pytest_e2e_accuracy.supervision import GIB, Grant, Holding, Supervision

CARD = torch.device("cuda", 0)
_CONTEXT = 684 * MIB
_STACKS = 264 * MIB
"""Both as measured on an H200. The stacks are a part of the context."""
_CPU_SLOWNESS = 30
"""A guess, for the few cases whose float64 run is too large for a small card."""
_SLICE = 5.0
TOO_LARGE = Footprint(10**12, 0)


@dataclass(frozen=True)
class Setting:
    card_gib: float = 80
    cards: int = 1
    cores: int = 16
    host_gib: float = 120
    measured: bool = True
    """Whether the shipped peaks are known."""
    noise: float = 0.0
    """Each case's times, and its peaks, are off by a factor of up to 1 plus this."""
    seed: int = 0
    other_program: Callable[[float], int] = lambda now: 0
    """The bytes that it holds on each card, by the time."""

    @property
    def workers(self) -> int:
        return workers_for(self.cores, may_wait=True)

    @property
    def card_bytes(self) -> int:
        return int(self.card_gib * GIB * 0.99)  # The driver keeps the rest.


class Span(NamedTuple):
    start: float
    end: float
    waited: float


@dataclass
class Outcome:
    seconds: float = 0.0
    busy: float = 0.0
    """The share of the cores' time in which a case was at work."""
    sizes: dict[str, str] = field(default_factory=dict)
    """By id, of each case that has a verdict."""
    spans: dict[str, Span] = field(default_factory=dict)
    events: Counter[str] = field(default_factory=Counter)
    idle: dict[str, float] = field(default_factory=dict)
    kept_for_the_end: Sequence[str] = ()


class Worker:
    """An xdist node, as far as its scheduler can tell."""

    shutting_down = False

    def __init__(self, start: Callable[[Worker, int], None]) -> None:
        self._start = start

    def send_runtest_some(self, indices: Sequence[int]) -> None:
        self._start(self, indices[0])


class Replay:
    def __init__(self, night: Night, setting: Setting) -> None:
        self.night, self.setting, self.clock, self.outcome = night, setting, Clock(), Outcome()
        self.admission = Admission(setting.cores, int(setting.host_gib * GIB))
        self.processes: dict[Ticket, _Process] = {}
        self.peaks = Peaks({})
        self._idle = IdleClock(self.admission)

    def run(self) -> Outcome:
        setting, ids, durations = self.setting, list(self.night), load_durations()
        order = Order(setting.workers, setting.host_gib * GIB, [setting.card_bytes] * setting.cards)
        cases = {id_: unsized(records) for id_, records in self.night.items()}
        if not setting.measured:
            cases = {id_: replace(case, builder="") for id_, case in cases.items()}

        def work(worker: Worker, index: int, task: Task) -> None:
            start = self.clock.now
            waited = self._run_case(cases[ids[index]], task)
            self.outcome.spans[ids[index]] = Span(start, self.clock.now, waited)
            scheduler.mark_test_complete(worker, index)

        scheduler = OneAtATime(
            None,
            setting.workers,
            order,
            lambda id_: order.demand(cases[id_], durations.estimate(cases[id_]), self.peaks),
            lambda id_: False,
        )
        for _ in range(setting.workers):
            worker = Worker(lambda worker, index: self.clock.start(partial(work, worker, index)))
            scheduler.add_node(worker)
            scheduler.add_node_collection(worker, ids)
        self.outcome.kept_for_the_end = scheduler.kept_for_the_end
        scheduler.schedule()
        self.clock.run()
        load = self._idle.load()
        whole = load.seconds * load.cores
        idle = {what: lost / whole for what, lost in {**load.idle, "cases": load.unasked}.items()}
        return replace(self.outcome, seconds=load.seconds, busy=1 - sum(idle.values()), idle=idle)

    def change(self, change: Callable[[], None]) -> None:
        self._idle.tick(self.clock.now)
        change()
        for ticket in self.admission.advance():
            self.clock.wake(self.processes[ticket].task)
        for ticket, process in self.processes.items():
            if ticket.seated and process.is_queuing:
                process.is_queuing = False
                self.clock.wake(process.task)
        self._idle.tick(self.clock.now)

    def used(self, card: int | None) -> int:
        neighbours = (p for ticket, p in self.processes.items() if ticket.card == card)
        return sum(p.in_use for p in neighbours) + self.setting.other_program(self.clock.now)

    def _run_case(self, case: Case, task: Task) -> float:
        """Returns the seconds that its last try waited."""
        alone: Alone = ""
        too_large = 0
        while True:
            ticket = Ticket(
                dict.fromkeys(range(self.setting.cards), self.setting.card_bytes), alone
            )
            process = self.processes[ticket] = _Process(replay=self, ticket=ticket, task=task)
            process.sizes_too_large = too_large
            try:
                self.outcome.sizes[case.id] = process.check(case)
                return process.waited
            except sizing.DoesNotFitError:
                self.outcome.events["do not fit"] += 1
                return process.waited
            except torch.OutOfMemoryError:
                self.outcome.events["compiled again"] += 1
                is_alone = alone or not ticket.shared_card
                alone, too_large = ("", too_large + 1) if is_alone else ("card", too_large)
            finally:
                del self.processes[ticket]
                self.change(partial(self.admission.leave, ticket))


@dataclass(kw_only=True)
class _Process(Supervision):
    """One case's process: its host and its allocator."""

    replay: Replay
    ticket: Ticket
    task: Task
    is_queuing: bool = True
    waited: float = 0.0
    _context: int = 0
    _taken: int = 0
    _kept: int = 0
    _limit: float = float("inf")

    def check(self, case: Case) -> str:
        replay, setting = self.replay, self.replay.setting
        self._wait(partial(replay.admission.enter, self.ticket))
        self.card_memory, self.host_memory = setting.card_bytes, int(setting.host_gib * GIB)
        self.may_park, self.measured = True, replay.peaks.of(case)
        records = replay.night[case.id]
        footprints = {record.case.size: record.footprint for record in records}
        plan = sizing.size_case(case, lambda c: footprints.get(c.size, TOO_LARGE), CARD, CARD, self)
        record = _varied(next(r for r in records if r.case.size == plan.size), setting)
        if plan.reference_device != CARD:
            record = _with_reference_on_cpu(record)
        self._work(record.seconds - sum(stage.seconds for stage in record.stages))
        host_bytes = plan.needs["host"] + interpreter_bytes(on_card=True)
        self._wait(partial(replay.admission.admit, self.ticket, host_bytes, plan.needs["card"]))
        self._context = _CONTEXT
        turns, compiled = Turns(self, self, plan.needs), set[int]()
        for stages in _repeatable_parts(record.stages):
            play = partial(turns.run, partial(self._play, stages, turns, compiled))
            if stages[0].name in PROOF_STAGES:
                self._prove(stages[0].name, play, turns)
            else:
                play()
        return plan.size

    def _prove(self, name: str, play: Callable[[], None], turns: Turns) -> None:
        with suppress(torch.OutOfMemoryError):
            if turns.may_fit(name):
                play()
                return
        turns.clear()
        self.replay.outcome.events[f"without {name}"] += 1

    def _play(self, stages: Sequence[Stage], turns: Turns, compiled: set[int]) -> None:
        try:
            for stage in stages:
                if stage.name == OFF_CARD and id(stage) in compiled:
                    continue
                self._hold(stage.kept)
                if stage.name == OFF_CARD:
                    turns.leave()
                    compiled.add(id(stage))
                else:
                    turns.begin(stage.name)
                    self._take(stage)
                self._work(stage.seconds)
        finally:
            self._hold(stages[0].kept)  # What it had before is not these stages' to free.

    def _take(self, stage: Stage) -> None:
        free = self.replay.setting.card_bytes - self.replay.used(self.ticket.card)
        if stage.kept + stage.peak > self._limit or stage.peak > free:
            self.replay.outcome.events["stages repeated"] += 1
            self._work(stage.seconds / 2)
            raise torch.OutOfMemoryError
        self._taken = stage.peak

    def _work(self, seconds: float) -> None:
        """Slower while there are more cases at work than cores."""
        admission = self.replay.admission
        while seconds > 0:
            self.task.sleep(min(seconds, _SLICE) * max(1, admission.running() / admission.cores))
            seconds -= _SLICE

    def _hold(self, kept: int) -> None:
        self._kept, self._taken = kept, 0

    def _wait(self, change: Callable[[], None]) -> None:
        since = self.replay.clock.now
        self.replay.change(change)
        self.task.wait()
        self.waited += self.replay.clock.now - since

    def reserve(self, wanted: int, least: int, holding: Holding) -> Grant | None:
        self._wait(partial(self.replay.admission.reserve, self.ticket, wanted, least, holding))
        return self.ticket.grant

    def release(self, holding: Holding) -> None:
        self.replay.change(partial(self.replay.admission.release, self.ticket, holding))

    def holding(self) -> Holding:
        total = self.replay.setting.card_bytes
        return Holding(self._kept, max(0, total - self.replay.used(self.ticket.card)), total)

    @property
    def overhead(self) -> int:
        return _STACKS if self.replay.setting.card_bytes * WORTH_A_SHARE < _STACKS else 0

    def open(self, limit: int) -> None:
        self._limit, self._context = limit, _CONTEXT

    def close(self, limit: int) -> None:
        self._limit, self._context = limit, _CONTEXT - self.overhead

    @property
    def in_use(self) -> int:
        return self._context + self._kept + self._taken

    def peak(self) -> int:
        return self._kept + self._taken

    def trim(self) -> None:
        pass

    collect_garbage = reset_peak = trim


def _repeatable_parts(stages: Sequence[Stage]) -> Iterator[list[Stage]]:
    """As a check gives them to `Turns.run`."""
    part: list[Stage] = []
    last = ""
    for stage in stages:
        goes_on = (
            stage.name in (OFF_CARD, "comparison", "second_look")
            or stage.name == last == "compiled"
        )
        if part and not goes_on:
            yield part
            part = []
        part.append(stage)
        last = last if stage.name == OFF_CARD else stage.name
    yield part


def _with_reference_on_cpu(record: Recorded) -> Recorded:
    narrow = max(stage.peak for stage in record.stages if stage.name == "eager")

    def moved(stage: Stage) -> Stage:
        if stage.name in PROOF_STAGES:  # The real run stays on the card, beside its shadows.
            return replace(stage, seconds=stage.seconds * _CPU_SLOWNESS, peak=narrow)
        if stage.name in ("reference", "comparison", "second_look"):
            return Stage(OFF_CARD, stage.seconds * _CPU_SLOWNESS)
        return stage

    stages = tuple(map(moved, record.stages))
    longer = sum(new.seconds - old.seconds for new, old in zip(stages, record.stages, strict=True))
    return replace(record, seconds=record.seconds + longer, stages=stages)


def _varied(record: Recorded, setting: Setting) -> Recorded:
    draw = random.Random(f"{setting.seed} {record.case.id}")
    time, memory = ((1 + setting.noise) ** draw.uniform(-1, 1) for _ in range(2))
    stages = tuple(
        replace(stage, seconds=stage.seconds * time, peak=int(stage.peak * memory))
        for stage in record.stages
    )
    return replace(record, seconds=record.seconds * time, stages=stages)
