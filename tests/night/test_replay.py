"""A recorded night through the real scheduling, against fake cards. All times are simulated."""

from functools import cache
from statistics import median

import pytest

from benchmarks.night import recording
from benchmarks.night.replay import Replay, Setting
from pytest_e2e_accuracy.isolation.scheduling.peaks import least_card
from pytest_e2e_accuracy.plugin.controller.forecast import Forecast
from pytest_e2e_accuracy.plugin.options.table import Settings
from pytest_e2e_accuracy.selection.durations import load_durations
from pytest_e2e_accuracy.supervision import GIB

WHOLE_NIGHT = recording.in_dtype(recording.read())
SECONDS = {id_: max(record.seconds for record in runs) for id_, runs in WHOLE_NIGHT.items()}
# No schedule keeps the cores busy beside a case that outlasts one core's share of the night, or
# beside one whose turns leave no room for their contexts.
LONG = frozenset(id_ for id_ in SECONDS if 32 * SECONDS[id_] > sum(SECONDS.values()))
CROWDING = frozenset(
    id_
    for id_, runs in WHOLE_NIGHT.items()
    if max(least_card(record.stages) for record in runs) > 64 * GIB
)


@cache
def replay(without=LONG, **setting):
    night = {id_: runs for id_, runs in WHOLE_NIGHT.items() if id_ not in without}
    outcome = Replay(night, Setting(**{"noise": 0.1, **setting})).run()
    assert outcome.sizes.keys() == night.keys(), outcome.events
    return outcome


def whole(**setting):
    return replay(without=frozenset(), **setting)


def seconds(**setting):
    """Which case ends last is a matter of luck."""
    return median(replay(**setting, seed=seed).seconds for seed in range(3))


def test_a_case_that_outlasts_all_others_is_not_held_up():
    longest = max(SECONDS.values())
    assert longest < whole(noise=0).seconds < 1.25 * longest
    assert all(replay(without=CROWDING, seed=seed).seconds < 1.25 * longest for seed in range(3))


def test_the_replay_takes_as_long_as_the_night_did_on_the_card():
    outcome = whole(noise=0)
    assert (outcome.seconds, outcome.busy) == pytest.approx((678, 0.71), rel=0.1)


def test_one_large_card_keeps_the_cores_busy_while_there_are_cases_for_them():
    """About one seed in four falls short."""
    outcomes = [replay(without=CROWDING, seed=seed) for seed in range(7)]
    assert median(each.busy / (1 - each.idle["cases"]) for each in outcomes) > 0.85


def test_cases_that_need_most_of_the_card_add_less_time_than_one_of_them_takes():
    assert set(whole(noise=0).kept_for_the_end) == CROWDING
    assert seconds() < seconds(without=LONG | CROWDING) + max(SECONDS[id_] for id_ in CROWDING)


@pytest.mark.parametrize("seed", range(3))
def test_one_large_card_makes_no_model_smaller(seed):
    outcome = whole(seed=seed)
    assert not outcome.events["compiled again"]
    for id_, runs in WHOLE_NIGHT.items():
        assert outcome.sizes[id_] == max(runs, key=lambda r: r.footprint.parameters).case.size


def test_without_a_case_that_outlasts_all_others_the_cores_finish_together():
    """In about one seed in six, a case whose large turns were passed over ends alone."""
    outcomes = [replay(without=LONG | CROWDING, seed=seed) for seed in range(7)]
    assert median(each.idle["cases"] for each in outcomes) < 0.1
    for uneven in (each for each in outcomes if each.idle["cases"] >= 0.1):
        start, end, waited = max(uneven.spans.values(), key=lambda span: span.end)
        assert waited > (end - start) / 2


def test_a_small_card_gives_every_case_a_result_with_several_at_work():
    """Its memory is the limit, so most cores wait."""
    assert replay(card_gib=16).busy * 16 > 4


@pytest.mark.parametrize("card_gib", [16, 40])
def test_no_case_on_a_smaller_card_is_compiled_twice(card_gib):
    assert not replay(card_gib=card_gib).events["compiled again"]


@pytest.mark.parametrize("card_gib", [16, 40])
def test_no_case_on_a_smaller_card_comes_near_its_time_limit(card_gib):
    spans = replay(card_gib=card_gib).spans.values()
    assert max(end - start - waited for start, end, waited in spans) < Settings.timeout / 2


def test_more_cards_and_cores_are_used():
    assert seconds(cards=2, cores=32, host_gib=240) < 0.65 * seconds()


def test_a_case_that_outgrows_its_share_repeats_a_stage_and_no_compilation():
    wild = replay(noise=0.25, seed=1)
    assert wild.events["stages repeated"] > 10
    assert wild.events["compiled again"] <= 2  # Those that now fit no card at full size.
    assert seconds(noise=0.25) < 1.25 * seconds()


@pytest.mark.parametrize("stay", [60, 150])
def test_memory_that_another_program_gives_back_is_used_again(stay):
    for_a_while = replay(other_program=lambda now: 40 * GIB * (now < stay))
    assert for_a_while.sizes == replay(seed=0).sizes
    assert not for_a_while.events["compiled again"]
    assert for_a_while.seconds < replay(seed=0).seconds + 120


@pytest.mark.parametrize("share", [0.2, 0.4, 0.6, 0.8])
def test_the_time_left_is_right_to_a_tenth_of_the_night(share):
    outcome, durations = whole(seed=0), load_durations()
    now = share * outcome.seconds
    forecast = Forecast(lambda id_: durations.estimate(recording.unsized(WHOLE_NIGHT[id_])))
    forecast.cores, forecast.kept_for_the_end = Setting().cores, outcome.kept_for_the_end
    for id_, (start, end, waited) in outcome.spans.items():
        if start <= now:
            forecast.started[id_] = start
        if end <= now:
            forecast.finish(id_, end, worked=end - start - waited)
    unfinished = [id_ for id_, span in outcome.spans.items() if span.end > now]
    left = forecast.seconds_left(now, unfinished, Setting().workers)
    assert now + left == pytest.approx(outcome.seconds, rel=0.1)
