"""A recorded night through the real scheduling, against fake cards. All times are simulated."""

import pytest

from benchmarks.night import recording
from benchmarks.night.replay import Replay, Setting
from pytest_e2e_accuracy.supervision import GIB

NIGHT = recording.read()


def replay(**setting):
    outcome = Replay(NIGHT, Setting(**{"noise": 0.1, **setting})).run()
    assert outcome.sizes.keys() == NIGHT.keys(), outcome.events
    return outcome


@pytest.mark.parametrize("seed", range(3))
def test_one_large_card_keeps_the_cores_busy_and_makes_no_model_smaller(seed):
    outcome = replay(seed=seed)
    assert outcome.busy > 0.85
    assert not outcome.events["compiled again"]
    largest = {id_: max(runs, key=lambda r: r.footprint.parameters) for id_, runs in NIGHT.items()}
    assert outcome.seconds < 1.2 * sum(record.seconds for record in largest.values()) / 16
    assert outcome.sizes == {id_: record.case.size for id_, record in largest.items()}


def test_a_small_card_gives_every_case_a_result_in_under_twice_the_time():
    assert replay(card_gib=16).seconds < 2 * replay().seconds


def test_more_cards_and_cores_are_used():
    one, two = replay(), replay(cards=2, cores=32, host_gib=240)
    assert two.seconds < 0.65 * one.seconds


def test_a_case_that_outgrows_its_share_repeats_a_stage_and_no_compilation():
    calm, wild = replay(), replay(noise=0.25, seed=1)
    assert wild.events["stages repeated"] > 10
    assert wild.events["compiled again"] <= 2  # Those that now fit no card at full size.
    assert wild.seconds < 1.25 * calm.seconds


def test_memory_that_another_program_gives_back_is_used_again():
    for_a_while = replay(other_program=lambda now: 40 * GIB * (now < 60))
    assert for_a_while.seconds < replay().seconds + 120
