from dataclasses import replace

import pytest

from tests.reports.samples import ENVIRONMENT, attempt, failing, flaky, result, run

CASE = "huggingface_float16_training::A"
RESULT_OF_LETTER = {".": result, "F": failing, "f": flaky}


def nights(letters, *, upgrades=False, **fields):
    """A run a night, named so that the files sort against their dates."""
    return {
        f"n{99 - day}": run(
            RESULT_OF_LETTER[letter]("A", **fields),
            started=f"2026-03-{day:02}T01:00:00+00:00",
            environment=ENVIRONMENT | {"kernel": f"6.{day * upgrades}"},
        )
        for day, letter in enumerate(letters, 1)
    }


def test_the_rate_and_the_first_bad_run_with_what_changed(command):
    done = command("history .", **nights("F..FF", upgrades=True))
    assert done.code == 0
    title = "Last good n96.json (2026-03-03 01:00), first bad n95.json (2026-03-04 01:00)"
    assert done.rows(title) == [
        f"{CASE}: fail_accuracy, still failing",
        "name last good first bad",
        "kernel 6.3 6.4",
    ]
    assert done.rows("Rates")[1] == f"{CASE} 3 of 5, 60% (95% interval 23% to 88%) 5 fail_accuracy"


@pytest.mark.parametrize(
    ("letters", "options", "advice"),
    [
        ("..f.", {}, "add"),
        ("..F.", {}, "add"),
        (".F.F.", {"upgrades": True}, "add"),
        ("..F.", {"upgrades": True}, None),
        ("..FF", {}, None),
        ("f" + "." * 20, {}, None),
        ("..f.", {"marked_flaky": True}, None),
        ("." * 19, {"marked_flaky": True}, None),
        ("." * 20, {"marked_flaky": True}, "drop"),
        ("F" * 20, {"marked_flaky": True}, "drop"),
    ],
)
def test_flaky_marks(command, letters, options, advice):
    done = command("history .", **nights(letters, **options))
    given = [word for word in ("add", "drop") if done.rows(f"Flaky marks to {word}")]
    assert given == [advice] * bool(advice)


def test_another_device_is_another_history(command):
    runs = nights("..")
    runs["xpu"] = replace(runs["n97"], results=(failing("A", case={"device": "xpu"}),))
    done = command("history .", **runs)
    assert [row.split(" of ")[0] for row in done.rows("Rates")[1:]] == [
        f"{CASE}, device xpu 1",
        f"{CASE}, device cuda 0",
    ]
    assert not done.rows("Last good")


def test_a_shard_beside_its_merged_file_counts_once(command):
    timed = result("A", attempt(timings={"compiled": 12.3456}))
    a = run(timed, started="2026-03-01T01:05:00Z")
    b = run(result("B", attempt(timings={"compiled": 7.891})), started="2026-03-01T01:00:00Z")
    command("merge a.json b.json -o all.json", a=a, b=b)
    done = command("history .")
    assert done.rows("Rates")[1].startswith(f"{CASE} 0 of 1,")
    assert "Counted once: 2 results" in done.out


def test_a_folder_that_cannot_be_put_in_order_is_refused(command):
    assert "no .json results files" in command("history .").err
    assert 'a.json: "started" must be' in command("history .", a=run(result("A"))).err
