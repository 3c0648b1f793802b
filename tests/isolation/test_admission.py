"""Admission against fake cards, on a simulated clock."""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass

import pytest

from pytest_e2e_accuracy.isolation.admission import CONTEXT, Admission, Ticket
from pytest_e2e_accuracy.isolation.limits import GIB


@dataclass(eq=False)
class Work:
    """Sizes in GiB."""

    compile: float = 2
    judge: float = 6
    host: float = 2
    compile_seconds: float = 80
    judge_seconds: float = 5
    alone: str = ""
    stage: str = "entered"
    on_card: float = 0
    started: float = 0
    finished: float = 0


def simulate(works, cards, workers=16, host=120, cases_per_card=None):
    """Run to the end, checking the limits at every step. Returns the share of busy core time."""
    admission = Admission(workers, host * GIB, cases_per_card)
    sizes = {index: size * GIB for index, size in enumerate(cards)}
    pending, live, events, order, now = deque(works), {}, [], itertools.count(), 0.0

    def ask(ticket, stage):
        work = live[ticket]
        work.stage, work.on_card = f"wants {stage}", 0
        admission.reserve(ticket, stage, work.host * GIB, getattr(work, stage) * GIB, now)

    while pending or live:
        while pending and len(live) < workers:
            ticket = Ticket(sizes, pending[0].alone)
            live[ticket] = pending.popleft()
            admission.enter(ticket)
        granted = admission.advance(now)
        for ticket, work in live.items():
            if ticket.seated and work.stage == "entered":
                work.started = now
                ask(ticket, "compile")
        for ticket in granted + admission.advance(now):
            work = live[ticket]
            work.stage = work.stage.removeprefix("wants ")
            work.on_card = getattr(work, work.stage)
            end = now + getattr(work, f"{work.stage}_seconds")
            heapq.heappush(events, (end, next(order), ticket))
        check_limits(live, sizes, host, cases_per_card)
        assert events, "deadlock"
        now, _, ticket = heapq.heappop(events)
        if live[ticket].stage == "compile":
            ask(ticket, "judge")
        else:
            live.pop(ticket).finished = now
            admission.leave(ticket)
    return sum(work.compile_seconds + work.judge_seconds for work in works) / (now * workers)


def check_limits(live, sizes, host, cases_per_card):
    seated = {ticket: work for ticket, work in live.items() if ticket.seated}
    on_host = [work.host for ticket, work in seated.items() if ticket.has_host_memory]
    assert len(on_host) == 1 or sum(on_host) <= host
    assert len(seated) == 1 or not any(ticket.alone == "machine" for ticket in seated)
    for card, size in sizes.items():
        here = {ticket: work for ticket, work in seated.items() if ticket.card == card}
        held = [work.on_card * GIB for work in here.values() if work.on_card]
        assert len(held) <= 1 or sum(held) + len(here) * CONTEXT <= size
        assert len(here) <= (cases_per_card or len(here))
        assert len(here) == 1 or not any(ticket.alone for ticket in here)


@pytest.mark.parametrize("seed", range(40))
def test_every_case_runs_and_no_limit_is_passed(seed):
    draw = random.Random(seed)
    works = [
        Work(
            compile=draw.choice([0.5, 1, 2, 8, 30]),
            judge=draw.choice([1, 4, 12, 50, 100]),
            host=draw.choice([1, 2, 10, 70]),
            compile_seconds=draw.uniform(30, 200),
            judge_seconds=draw.uniform(2, 20),
            alone=draw.choice([""] * 20 + ["card", "machine"]),
        )
        for _ in range(60)
    ]
    cards = draw.choice([[], [16], [80], [16, 80], [24] * 4])
    simulate(works, cards, draw.choice([2, 16]), 64, draw.choice([None, None, 1, 3]))
    assert all(work.finished for work in works)


def test_cores_stay_busy_with_a_few_huge_cases_among_many():
    draw = random.Random(0)
    works = [Work(compile_seconds=draw.uniform(30, 130)) for _ in range(600)]
    for number in range(0, 500, 25):
        works[number] = Work(compile=10, judge=45, compile_seconds=150, judge_seconds=15)
    assert simulate(works, [80]) > 0.85


@pytest.mark.parametrize(
    "huge", [{"judge": 70}, {"compile": 70}, {"judge": 200}, {"host": 110}, {"alone": "card"}]
)
def test_a_huge_case_gets_its_turn_in_a_stream_of_small_ones(huge):
    draw = random.Random(0)
    works = [Work(compile_seconds=draw.uniform(30, 130)) for _ in range(1000)]
    works[40] = Work(**huge)
    simulate(works, [80])
    assert works[40].finished < works[200].started


def seated(admission, count, cards):
    tickets = [Ticket({index: size * GIB for index, size in cards.items()}) for _ in range(count)]
    for ticket in tickets:
        admission.enter(ticket)
    admission.advance(0)
    return [ticket for ticket in tickets if ticket.seated]


def test_a_judge_stage_does_not_wait_behind_a_case_that_waits_for_the_host():
    admission = Admission(4, 10 * GIB)
    first, second = seated(admission, 2, {0: 80})
    admission.reserve(first, "compile", 8 * GIB, GIB, 0)
    admission.reserve(second, "compile", 8 * GIB, 70 * GIB, 0)
    assert admission.advance(0) == [first]
    admission.reserve(first, "judge", 8 * GIB, 70 * GIB, 1000)
    assert admission.advance(1000) == [first]


def test_cases_spread_over_the_cards_and_contexts_never_fill_one():
    tickets = seated(Admission(16, 100 * GIB), 4, {0: 80, 3: 80})
    assert [ticket.card for ticket in tickets] == [0, 3, 0, 3]
    assert len(seated(Admission(64, 100 * GIB), 64, {0: 16})) * CONTEXT < 8 * GIB


@pytest.mark.parametrize(
    ("expected", "running", "cores"),
    [(None, 1, [1]), (100, 2, [1, 1]), (1, 1, [16]), (3, 3, [5, 5, 5]), (1, 2, [8, 8])],
)
def test_spare_cores_go_to_the_last_cases(expected, running, cores):
    admission = Admission(16, 100 * GIB)
    admission.expected = expected
    for ticket in seated(admission, running, {}):
        admission.reserve(ticket, "compile", GIB, 0, 0)
    assert [ticket.cores for ticket in admission.advance(0)] == cores


def test_a_running_case_gains_the_cores_of_those_that_finish():
    admission = Admission(4, 100 * GIB)
    last, *others = seated(admission, 4, {})
    for ticket in (last, *others):
        admission.reserve(ticket, "compile", GIB, 0, 0)
    admission.advance(0)
    shares = [admission.widen(last)]
    for left, other in zip((3, 2, 1), others, strict=True):
        admission.expected = left
        admission.leave(other)
        shares.append(admission.widen(last))
    assert shares == [1, 1, 2, 4]
    assert last.threads == 1
