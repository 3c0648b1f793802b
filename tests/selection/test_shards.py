from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports.json_file import write_run
from pytest_e2e_accuracy.result import RunResults
from pytest_e2e_accuracy.selection.durations import Durations, load_durations, write_durations
from pytest_e2e_accuracy.selection.shards import parse_shard, take_shard
from tests.selection.samples import case, result
from tests.selection.saved_forms import seeded, untidy_table

HEADER = "suite,model,dtype,mode,variant,seconds"
RESULTS = [
    result(case("Slow"), "pass", seconds=300),
    result(case("Slow", dtype="float16"), "fail_accuracy", seconds=500),
    result(case("Quick", mode="inference"), "pass", seconds=4),
    result(case("Absent"), "skipped"),
]


@seeded
@given(st.lists(st.floats(1, 500), max_size=30), st.integers(1, 6), st.data())
def test_shards_are_disjoint_complete_balanced_and_the_same_anywhere(seconds, count, data):
    cases = [case(f"m{number}") for number in range(len(seconds))]
    durations = Durations(zip(cases, seconds, strict=True))
    elsewhere = [replace(c, device="xpu", size="full") for c in data.draw(st.permutations(cases))]
    shards = [take_shard(cases, (number, count), durations) for number in range(1, count + 1)]
    assert sorted(c.id for shard in shards for c in shard) == sorted(c.id for c in cases)
    loads = [sum(map(durations.estimate, shard)) for shard in shards]
    assert max(loads) - min(loads) <= max(seconds, default=0) + 1e-6
    for number, shard in enumerate(shards, 1):
        other = take_shard(elsewhere, (number, count), durations)
        assert {c.id for c in other} == {c.id for c in shard}


def test_one_long_case_gets_a_shard_to_itself():
    cases = [case(model) for model in "abcd"]
    durations = Durations(zip(cases, [10, 10, 90, 10], strict=True))
    assert take_shard(cases, parse_shard("1/2"), durations) == [case("c")]


@pytest.mark.parametrize("text", ["0/4", "5/4", "2", "1/0", "-1/4", "a/b", ""])
def test_a_wrong_shard(text):
    with pytest.raises(InputError, match="such as 2/4"):
        parse_shard(text)


def test_without_a_record_training_takes_longer():
    for durations in (Durations(), load_durations(None)):
        assert durations.estimate(case()) > durations.estimate(case(mode="inference")) > 0


@pytest.mark.parametrize("name", ["durations.csv", "results.json"])
def test_estimates_come_from_the_most_alike_records(tmp_path, name):
    write_durations(tmp_path / "durations.csv", RESULTS)
    write_run(tmp_path / "results.json", RunResults(tuple(RESULTS)))
    estimate = load_durations(tmp_path / name).estimate
    assert estimate(case("Slow", dtype="float16")) == pytest.approx(500)
    assert estimate(case("Slow", dtype="bfloat16")) == pytest.approx(400)
    assert estimate(case("Quick")) == pytest.approx(10)
    assert estimate(case("Absent")) == estimate(case("Unknown")) == pytest.approx(300)


@seeded
@given(untidy_table([HEADER.split(","), ["zoo", "Net", "float32", "training", "", "12.5"]]))
def test_durations_however_saved(tmp_path, content):
    (path := tmp_path / "durations.csv").write_bytes(content)
    assert load_durations(path).estimate(case()) == pytest.approx(12.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER}\nzoo,Net,float32,training,,soon", ":2: seconds must be a number.*'soon'"),
        (f"{HEADER}\nzoo,Net,float32,training,,nan", ":2: seconds must be a number.*'nan'"),
        (f"{HEADER}\nzoo,Net,float32,trainig,,3", ":2: unknown mode"),
        ("zoo,Net,float32,training,,3", "or the header"),
        ('{"cases": [{"model"', "cut short"),
        ('{"cases": [{}]}', "not a results file"),
        ('{"format": 1, "cases": [{}]}', "case 1 has no duration"),
        ('{"format": 2, "cases": []}', "newer format 2"),
        (f"{HEADER}\nzoo,,float32,training,,3", ":2: the model's name is missing"),
        (f"{HEADER}\nzoo,Net,float32,training,,3,5", ":2: 7 cells"),
        (f"{HEADER}\nzoo;Net;float32;training;;1,250", ":2: .* may mean 1.25 or 1250"),
    ],
)
def test_wrong_durations(tmp_path, text, message):
    (path := tmp_path / "durations").write_text(text)
    with pytest.raises(InputError, match=message):
        load_durations(path)
