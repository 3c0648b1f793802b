"""The same night under an earlier design, in which a case held the card while it compiled.

Its admission, sizing and order are read from git, so this needs a clone with its history.
"""

from __future__ import annotations

import csv
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from benchmarks.night.clock import Clock, Task
from benchmarks.night.recording import Night, unsized
from benchmarks.night.replay import CARD, TOO_LARGE, Outcome, Setting
from pytest_e2e_accuracy.supervision import GIB

REVISION = "9663e7d"
RAN_OUT = ("DebertaForMaskedLM", "MT5ForConditionalGeneration", "YituTechConvBert")
"""In training, on the real card. What overfilled it is in no recording, so they are named."""
_MOVED = {
    "pytest_e2e_accuracy.isolation.pool": "before_pool",
    "isolation.limits": "supervision",
    "check.devices": "checker.hardware.devices",
    "check.precision": "checker.model.precision",
}
_JUDGING = ("reference", "comparison", "second_look")
_COMPILE_SLOWNESS = 1.3
"""It had none of `checker.compile.speedups`."""


def _show(path: str) -> str:
    return subprocess.check_output(["git", "show", f"{REVISION}:{path}"], text=True)


@cache
def _module(path: str) -> Any:
    source = _show(f"pytest_e2e_accuracy/{path}.py")
    for old, new in _MOVED.items():
        source = source.replace(old, new)
    name = f"before_{path.rpartition('/')[2]}"
    module = sys.modules[name] = ModuleType(name)
    exec(source, vars(module))
    return module


def replay(night: Night, setting: Setting, until: float, ran_out: tuple[str, ...]) -> Outcome:
    _module("isolation/pool")
    old, sizing = _module("isolation/admission"), _module("check/sizing")
    clock, outcome, host = Clock(), Outcome(), int(setting.host_gib * GIB)
    admission, tasks, queuing = old.Admission(setting.cores, host), {}, set()
    rows = csv.DictReader(_show("model_lists/durations.csv").splitlines())
    seconds = {(row["model"], row["mode"]): float(row["seconds"]) for row in rows}
    cases = sorted(map(unsized, night.values()), key=lambda c: seconds.get((c.model, c.mode), 0))

    def change(change: Callable[[], None]) -> None:
        change()
        granted = admission.advance(clock.now)
        seated = [ticket for ticket in tasks if ticket in queuing and ticket.seated]
        queuing.difference_update(seated)
        for ticket in (*granted, *seated):
            clock.wake(tasks[ticket])

    def work(task: Task, seconds: float) -> None:
        outcome.busy += min(seconds, until - clock.now) / setting.cores
        task.sleep(seconds)

    def check(task: Task, case: Any, alone: str) -> bool:
        records = {record.case.size: record for record in night[case.id]}
        footprints = {size: record.footprint for size, record in records.items()}
        plan = sizing.plan_case(
            case, lambda c: footprints.get(c.size, TOO_LARGE), CARD, CARD, setting.card_bytes, host
        )
        record = records[plan.size]
        judging = sum(stage.seconds for stage in record.stages if stage.name in _JUDGING)
        ticket = old.Ticket(dict.fromkeys(range(setting.cards), setting.card_bytes), alone)
        tasks[ticket] = task
        queuing.add(ticket)
        change(partial(admission.enter, ticket))
        task.wait()
        for stage, size, seconds in (
            ("compile", plan.compile_card_bytes, (record.seconds - judging) * _COMPILE_SLOWNESS),
            ("judge", plan.judge_card_bytes, judging),
        ):
            change(partial(admission.reserve, ticket, stage, plan.host_bytes, size, clock.now))
            task.wait()
            work(task, seconds)
        change(partial(admission.leave, ticket))
        if not (ended := bool(alone) or not case.training or case.model not in ran_out):
            outcome.events["compiled again"] += 1
        else:
            outcome.sizes[case.id] = plan.size
        return ended

    def worker(task: Task) -> None:
        while cases:
            try:
                if not check(task, case := cases.pop(), ""):
                    check(task, case, "card")
            except sizing.DoesNotFitError:
                outcome.events["do not fit"] += 1

    for _ in range(setting.cores):
        clock.start(worker)
    clock.run(until)
    outcome.seconds, outcome.busy = clock.now, outcome.busy / clock.now
    return outcome
