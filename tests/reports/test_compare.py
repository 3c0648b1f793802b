import re
from pathlib import Path

import pytest

from pytest_e2e_accuracy.result import Outcome, Status
from tests.reports.samples import ENVIRONMENT, attempt, failing, flaky, key, result, run

CATEGORY = "huggingface_float16_training"
COMPARE = "compare old.json new.json"
KNOWN = {"outcome": Outcome.EXPECTED_FAILURE}
CRASH = result("A", attempt(status=Status.CRASH, message="SIGSEGV"))
SKIP = result("A", attempt(status=Status.SKIPPED))


def test_a_model_that_fails_on_a_newer_os(command):
    old = run(result("Albert"), result("Bert"))
    newer = ENVIRONMENT | {"os": "Ubuntu 24.04"}
    new = run(failing("Albert", "embed.grad"), result("Bert"), environment=newer)
    done = command(COMPARE, old=old, new=new)
    assert (done.code, done.out.splitlines()[0]) == (1, "1 regression")
    assert done.rows("Regressions by failing key")[1:] == ["embed.grad 1 Albert"]
    assert done.rows("Environment differences")[1:] == ["os Ubuntu 22.04 Ubuntu 24.04"]
    assert done.rows("Status")[2:] == [f"{CATEGORY} Albert pass fail_accuracy"]
    assert f"{CATEGORY} Bert pass pass" in command(f"{COMPARE} --all").rows("Status")


def test_many_models_are_grouped_by_key_and_every_difference_is_listed(command):
    outputs = ["logits"] * 9 + ["encoder_last_hidden_state"] * 5
    results = [
        failing(f"M{n}", output, *(f"m{n}.{layer}.grad" for layer in range(30)))
        for n, output in enumerate(outputs)
    ]
    upgraded = {name: {"version": "9"} for name in ("torch", "triton", "transformers")}
    old = run(*(result(r.case.model) for r in results))
    done = command(COMPARE, old=old, new=run(*results, environment=ENVIRONMENT | upgraded))
    rows = done.rows("Regressions by failing key")
    assert [row.split()[:2] for row in rows[1:3]] == [[outputs[0], "9"], [outputs[-1], "5"]]
    assert len(rows) == 1 + 2 + 14
    assert done.rows("Environment differences")[1:] == [
        "torch.version 2.13.0 9",
        "torch.commit aaa111 (none)",
        "triton.version 3.6.0 9",
        "triton.commit bbb222 (none)",
        "transformers.version 5.27.0 9",
    ]


def test_in_merged_runs_each_case_is_compared_on_its_own_machine(command):
    rebuilt = ENVIRONMENT | {"triton": {"version": "3.6.0", "commit": "ccc333"}}
    new = run(result("A"), failing("B"), case_environments={f"{CATEGORY}::B": rebuilt})
    text = " ".join(command(COMPARE, old=run(result("A"), result("B")), new=new).out.split())
    assert "None. For 1 case, of which 0 regressed" in text
    assert f"1 regressed: {CATEGORY}: B name old.json new.json triton.commit bbb222 ccc333" in text


@pytest.mark.parametrize(
    ("old", "new", "section", "code"),
    [
        (result("A"), CRASH, "Regressions", 1),
        (flaky("A"), failing("A"), "Regressions", 1),
        (SKIP, failing("A"), "Regressions", 1),
        (None, failing("A"), "Regressions", 1),
        (failing("A", **KNOWN), CRASH, "Regressions", 1),
        (failing("A"), result("A"), "Fixes", 0),
        (failing("A"), CRASH, "Other changes", 0),
        (failing("A"), failing("A", "logits", "loss"), "Other changes", 0),
        (result("A"), failing("A", **KNOWN), "Other changes", 0),
        (result("A"), SKIP, "Other changes", 0),
        (result("A"), None, "No longer run", 0),
        (failing("A"), failing("A"), None, 0),
        (result("A"), flaky("A"), None, 0),
    ],
)
def test_each_kind_of_change(command, old, new, section, code):
    old, new = (run(*filter(None, [result("Z"), one])) for one in (old, new))
    done = command(COMPARE, old=old, new=new)
    kinds = ("Regressions", "Fixes", "Other changes", "No longer run")
    assert [kind for kind in kinds if done.rows(kind)] == [section] * bool(section)
    assert done.code == code


def test_a_lost_case_is_red_and_runs_with_nothing_in_common_are_refused(command):
    old = run(result("A"))
    done = command(COMPARE, old=old, new=run(lost=old.selected))
    assert (done.code, done.rows("Status")[-1]) == (1, f"{CATEGORY} A pass lost")
    assert command(COMPARE, new=run(result("B"))).code == 2


def test_an_error_that_grew_sharply_is_listed_but_not_red(command):
    old = attempt(key("grew", 1e-4), key("tiny", 1e-9), key("steady", 1e-3))
    new = attempt(key("grew", 2e-3), key("tiny", 1e-6), key("steady", 3e-3))
    done = command(COMPARE, old=run(result("A", old)), new=run(result("A", new)))
    assert done.code == 0
    assert done.rows("Still passing")[1:] == [f"{CATEGORY}::A grew 1.0e-04 2.0e-03 4.0e-03 20x"]


def test_other_settings_are_warned_of(command):
    other = result("A", attempt(size="full"), case={"seed": 7, "backend": "aot_eager"})
    rows = command(COMPARE, old=run(result("A")), new=run(other)).rows("0 regressions")
    assert rows[2:] == [
        "Warning: size differs in 1 case: tiny in old.json, full in new.json",
        "Warning: backend differs in 1 case: inductor in old.json, aot_eager in new.json",
        "Warning: seed differs in 1 case: 0 in old.json, 7 in new.json",
    ]


def test_a_repeat_that_fails_on_a_later_seed_is_not_another_setting(command):
    attempts = attempt(key("logits"), seed=0), attempt(key("logits", 0.4), seed=1)
    repeated = result("A", *attempts, repeated=True, case={"seed": 1})
    done = command(COMPARE, old=run(result("A")), new=run(repeated))
    assert done.code == 1
    assert "Warning" not in done.out


@pytest.mark.parametrize(
    ("letters", "option", "steps"),
    [
        ("F.F", "", ["b.json to c.json"]),
        (".FF", "", ["a.json to b.json"]),
        (".F.", "", ["a.json to b.json"]),
        ("F.F", "--against-first", []),
        (".FF", "--against-first", ["a.json to b.json", "a.json to c.json"]),
    ],
)
def test_each_run_is_held_against_the_one_before_or_the_first(command, letters, option, steps):
    a, b, c = (run(failing("A") if letter == "F" else result("A")) for letter in letters)
    done = command(f"compare a.json b.json c.json {option}", a=a, b=b, c=c)
    assert re.findall(r"^Regressions from (.*json)$", done.out, re.MULTILINE) == steps
    assert done.code == bool(steps)
    assert done.rows("Status")[1].split()[2:] == [r.results[0].status for r in (a, b, c)]


@pytest.mark.parametrize(
    "only", [SKIP, result("A", attempt(status=Status.OOM), **KNOWN), result("B", SKIP.decisive)]
)
def test_a_new_run_that_compared_nothing_is_red(command, only):
    done = command(COMPARE, old=run(result("A")), new=run(only))
    assert (done.code, done.out.splitlines()[0]) == (1, "0 regressions, and nothing was checked")


@pytest.mark.parametrize("named", [True, False])
def test_one_shard_stands_in_only_for_the_same_shard(command, named):
    whole = run(result("A"), result("B"))
    shard = run(result("A"), shard=(1, 2), all_shards=whole.selected * named)
    done = command(COMPARE, old=whole, new=shard)
    assert (done.code, done.rows("Lost")[0]) == (1, f"missing shard 2/2 of {CATEGORY}")
    assert command(COMPARE, old=shard).code == 0


def test_a_row_that_a_new_csv_lacks_is_lost(command):
    command("report new.json --csv csv", new=run(result("A")))
    done = command("compare old.json csv", old=run(result("A"), result("B")))
    assert (done.code, done.rows("Lost")) == (1, [f"{CATEGORY}: B"])


@pytest.mark.parametrize("old", ["base", "base/inductor_huggingface_training.csv"])
@pytest.mark.parametrize(
    ("new", "section", "code"),
    [
        (failing("a"), None, 0),
        (result("A"), "Fixes", 0),
        (CRASH, "Regressions", 1),
        (failing("B", **KNOWN), "Regressions", 1),
        (failing("Unlisted"), "Regressions", 1),
        (failing("A", case={"dtype": "float32"}), "Regressions", 1),
        (failing("A", case={"mode": "inference"}), "Regressions", 1),
        (failing("A", case={"suite": "timm_models"}), "Regressions", 1),
    ],
)
def test_a_baseline_as_the_old_run(command, old, new, section, code):
    Path("base").mkdir()
    text = "name,float32,float16\nA,pass,fail_accuracy\nB,pass,pass\nGone,pass,pass\n"
    Path("base/inductor_huggingface_training.csv").write_text(text)
    done = command(f"compare {old} new.json", new=run(result("Z"), new))
    kinds = ("Regressions", "Fixes", "Other changes")
    assert [kind for kind in kinds if done.rows(kind)] == [section] * bool(section)
    assert (done.code, "Warning" in done.out) == (code, False)
    assert "Gone" in done.rows("No longer run")[0]


def test_a_baseline_passes_no_run_that_it_does_not_cover_or_that_is_incomplete(command):
    for name in ("known", "xpu_known"):
        Path(f"{name}.csv").write_text("name,accuracy\nA,pass\n")
    done = command("compare xpu_known.csv new.json", new=run(result("A")))
    assert done.code == 2
    assert f"no baseline for {CATEGORY} on cuda" in done.err
    for new in (run(SKIP), run(result("A"), shard=(1, 2)), run(lost=[f"{CATEGORY}::A"])):
        assert command("compare known.csv new.json", new=new).code == 1
