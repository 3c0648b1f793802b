"""The speed benchmark's arithmetic. Its timings are for the benchmark itself to show."""

from collections import Counter

import pytest

from benchmarks.throughput import sample_of, summarise
from pytest_e2e_accuracy.case import MODES, Case
from pytest_e2e_accuracy.selection.matrix import expand


def side(name, seconds, cpu_seconds, cases):
    return {
        "side": name,
        "selected": list("abcd"),
        "cores": 2,
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "peak_host_bytes": 2**30,
        "peak_card_bytes": 0,
        "cases": {key: {"status": "pass", "seconds": value} for key, value in cases.items()},
    }


def test_a_heavy_sample_does_not_flatter_the_ratio():
    ours = side("ours", 40, 72, {"a": 30, "b": 30, "c": 10, "d": 10})
    baselines = [side("baseline", 45, 45, {key: 45}) for key in "ab"]
    summary = summarise([ours, *baselines])
    assert summary["ours"]["cases_an_hour"] == 360
    assert summary["ours"]["cores_busy_percent"] == 90
    assert summary["ratio"] == pytest.approx(4.5)
    assert summary["ratio_corrected_for_sample"] == pytest.approx(3)
    with pytest.raises(SystemExit, match="not of the same cases"):
        summarise([ours, {**baselines[0], "selected": ["a"]}])


def test_samples_are_balanced_and_differ_by_offset():
    cases = expand(Case("s", ""), [f"model{n}" for n in range(16)], ["float16"], MODES)
    first, second = sample_of(cases, 6, 0), sample_of(cases, 6, 1)
    assert Counter(case.mode for case in first) == {"training": 3, "inference": 3}
    assert len({*first, *second}) == 12
