from pathlib import Path

import pytest

from pytest_e2e_accuracy.reports.json_file import read_run
from tests.reports.samples import ENVIRONMENT, failing, result, run


def shards(*results, named=True):
    """One shard for each result."""
    whole = tuple(r.case.id for r in results) if named else ()
    count = len(results)
    return [run(r, shard=(n, count), all_shards=whole) for n, r in enumerate(results, 1)]


def test_whole_shards_merge_even_if_they_share_no_category_or_hold_failures(command):
    a, b = shards(failing("A"), result("A", case={"mode": "inference"}))
    assert command("merge a.json b.json -o all.json --csv csv", a=a, b=b).code == 0
    merged = read_run(Path("all.json"))
    assert merged.results == (*b.results, *a.results)
    assert merged.shard is None
    assert len(list(Path("csv").rglob("*.csv"))) == 2


@pytest.mark.parametrize("named", [True, False])
def test_one_categorys_shard_does_not_stand_in_for_anothers(command, named):
    a1, a2 = shards(result("A"), result("B"), named=named)
    b1, _ = shards(*(result(name, case={"dtype": "float32"}) for name in "AB"), named=named)
    done = command("merge a1.json a2.json b1.json -o all.json", a1=a1, a2=a2, b1=b1)
    assert done.code == 1
    assert done.rows("Lost")[0] == "missing shard 2/2 of huggingface_float32_training"
    assert read_run(Path("all.json")).lost == ["huggingface_float32_training::B"] * named
    assert command("merge all.json -o again.json").code == 1


def test_a_late_shard_completes_an_earlier_merge(command):
    a, b = shards(result("A"), result("B"))
    assert command("merge a.json -o part.json", a=a).code == 1
    assert command("merge part.json b.json -o all.json", b=b).code == 0


def test_an_empty_shard_counts_as_present(command):
    runs = {"a": run(result("A"), shard=(1, 2)), "b": run(shard=(2, 2))}
    assert command("merge a.json b.json -o all.json", **runs).code == 0


def test_a_case_that_never_finished_is_lost(command):
    done = command("merge a.json -o all.json", a=run(result("A"), lost=["x_float32_training::B"]))
    assert (done.code, done.rows("Lost")) == (1, ["x_float32_training: B"])


def test_a_merge_of_nothing_is_not_green(command):
    assert command("merge a.json -o all.json", a=run()).code == 1


def test_a_case_counts_once_and_two_results_for_it_are_refused(command):
    runs = {"a": run(result("A")), "copy": run(result("A")), "other": run(failing("A"))}
    assert command("merge a.json copy.json -o all.json", **runs).out.startswith("1 case: 1 passed")
    done = command("merge a.json other.json -o all.json")
    assert done.code == 2
    assert "a.json and other.json have different results" in done.err


def test_each_machines_environment_stays_visible(command):
    newer = ENVIRONMENT | {"os": "Ubuntu 24.04"}
    runs = {"a": run(result("A")), "b": run(result("B"), environment=newer)}
    for done in (command("merge a.json b.json -o all.json", **runs), command("report all.json")):
        rows = done.rows("Another environment")
        assert rows[0] == "huggingface_float16_training: B"
        assert rows[2:] == ["os Ubuntu 22.04 Ubuntu 24.04"]
    assert read_run(Path("all.json")).environment_of("huggingface_float16_training::B") == newer


@pytest.mark.parametrize(
    "other",
    [
        {"tolerance": 1e9},
        {"backend": "eager"},
        {"min_compiled": 0.0},
        {"end_to_end_only": True},
        {"device": "cpu"},
        {"seed": 1},
        {"options": ("a=1",)},
    ],
    ids=lambda other: next(iter(other)),
)
def test_parts_of_one_run_must_have_its_settings(command, other):
    sharded = shards(result("A"), result("A", case={"mode": "inference", **other}))
    for a, b in (sharded, (run(result("A")), run(result("B", case=other)))):
        done = command("merge a.json b.json -o all.json", a=a, b=b)
        assert done.code == 2
        assert f"a.json and b.json are not parts of one run: {next(iter(other))} is" in done.err
        assert not Path("all.json").exists()


def test_sizes_must_agree_as_asked_for_and_not_as_they_fitted(command):
    def asked(size, one):
        return run(one, environment=ENVIRONMENT | {"requested": {"size": size}})

    a, b = result("A", case={"size": "full"}), result("B", case={"device": "cuda:1"})
    line = "merge a.json b.json -o all.json"
    assert command(line, a=asked("auto", a), b=asked("auto", b)).code == 0
    assert command(line, a=asked("auto", a), b=asked("tiny", b)).code == 2


def test_categories_that_ran_apart_may_have_settings_of_their_own(command):
    loose = result("A", case={"dtype": "bfloat16", "tolerance": 2.0})
    done = command("merge a.json b.json -o all.json", a=run(result("A")), b=run(loose))
    assert (done.code, "tolerance 1 and 2" in done.out) == (0, True)
