import math
import shlex

import pytest

from pytest_e2e_accuracy.reports.phrases import multiple
from pytest_e2e_accuracy.reports.rates import confidence_interval, seed_pattern
from pytest_e2e_accuracy.reports.speed import progress
from pytest_e2e_accuracy.reports.text import describe, describe_attempt, summary
from pytest_e2e_accuracy.result import Outcome, Status, Triage, Verdict
from tests.reports.samples import HOSTILE, attempt, failing, flaky, key, result, run


def squeezed(lines):
    return [" ".join(line.split()) for line in lines]


def test_a_failure_gives_each_figure_beside_the_allowed_one_worst_first():
    findings = key("logits"), key("norm.weight.grad", 0.044), key("embed.weight.grad", 0.316)
    failure = result("Albert", attempt(*findings), case={"tolerance": 2.0})
    assert describe(failure).splitlines() == [
        "Albert float16 training on cuda: fail_accuracy, 2 of 3 keys, "
        "worst embed.weight.grad (79x)",
        "",
        "  key                compiled  eager    allowed",
        "  embed.weight.grad  3.2e-01   1.0e-03  4.0e-03  79x",
        "  norm.weight.grad   4.4e-02   1.0e-03  4.0e-03  11x",
        "",
        "  Errors are relative to float64. "
        "The outputs agree, so the fault is in the backward pass.",
        "  Size tiny, tolerance 2, backend inductor, seed 0.",
        f"  Reproduce:  {failure.case.reproduce_command()}",
        "  Narrow down: add --e2e-triage",
    ]
    without_command = describe_attempt(failure.case, failure.decisive)
    assert without_command.splitlines() == describe(failure).splitlines()[:-2]


@pytest.mark.parametrize("logits", [key("logits", 1.0), key("logits", verdict=Verdict.UNCHECKED)])
def test_the_backward_pass_is_blamed_only_if_the_outputs_were_seen_to_agree(logits):
    assert "backward" not in describe(result("m", attempt(logits, key("w.grad", 1.0))))


def test_a_cut_table_still_names_every_failing_key():
    names = [f"layer.{number}.weight.grad" for number in range(1200)]
    text = describe(result("m", attempt(*(key(name, 1.0) for name in names))))
    assert set(names) <= set(text.replace(",", " ").split())
    assert len(text.splitlines()) < 350


def test_a_failure_without_a_figure_leads_with_its_note():
    findings = key("logits", 0.4), key("w.grad", None, note="missing"), key("loss", math.inf)
    assert describe(result("m", attempt(*findings))).splitlines()[0].endswith("w.grad (missing)")


def test_a_crash_shows_the_phase_and_the_end_of_the_output():
    output = "\n".join(f"\x1b[31mline {number}\x1b[0m" for number in range(500))
    crash = attempt(status=Status.CRASH, message="SIGSEGV", output_tail=output, phase="compiled")
    lines = describe(result("m", crash)).splitlines()
    assert lines[0] == "m float16 training on cuda: crash, SIGSEGV"
    assert {"  | line 499", "  | [440 lines left out]"} <= set(lines)
    assert "  It stopped in the compiled phase." in lines


def test_the_finer_points_are_in_the_failure_and_in_the_summary():
    findings = (
        key("logits", 0.4, call=2, scope="row"),
        key("noisy.grad", verdict=Verdict.UNCHECKED),
        key("kink.grad", second_look=True),
    )
    ran = attempt(*findings, size="shallow", compilation={"graph_breaks": 3}, notes=("reduced",))
    failure = result("m", ran, expected_graph_breaks=1)
    text, closing = describe(failure), "\n".join(summary(run(failure)))
    assert "worst row; second call" in text
    assert "The first call was right" in text
    assert "on the second call only" in closing
    assert "1 key unchecked: noisy.grad" in text
    assert "1 key cleared on a second look: kink.grad" in text
    for shared in ("3 graph breaks, and the baseline records 1", "noisy.grad", "kink.grad"):
        assert shared in text
        assert shared in closing
    assert "size shallow, tolerance 1" in closing
    assert "reduced" in closing
    assert "graph break" not in describe(result("m", ran, expected_graph_breaks=3))


def test_the_summary_groups_failures_by_category_and_lists_the_rest():
    results = (
        failing("A", "logits", "loss"),
        failing("B", "w.grad", case={"dtype": "amp_bf16", "variant": "ddp"}),
        flaky("C"),
        failing("D", outcome=Outcome.EXPECTED_FAILURE, reason="known"),
        result("E", outcome=Outcome.NEWLY_PASSING, reason="was broken"),
    )
    lines = squeezed(summary(run(*results, lost=["huggingface_float32_training::F"])))
    assert lines[0] == "6 cases: 1 flaky, 2 failed, 1 expected failure, 1 newly passing, 1 lost"
    for title, row in {
        "huggingface_float16_training": "A tiny fail_accuracy 2 of 2 keys, worst logits (100x)",
        "huggingface_amp_bf16_training_ddp": "B tiny fail_accuracy 1 of 1 key, worst w.grad (100x)",
    }.items():
        assert lines[lines.index(f"Failed in {title}") + 2] == row
    assert "huggingface_float16_training::C attempt 1: fail_accuracy, dense.bias.grad" in lines
    assert "huggingface_float16_training::E was broken" in lines
    assert "huggingface_float32_training: F" in lines


def test_cases_with_one_cause_are_told_once_and_what_was_not_found_says_so():
    found = Triage(stage="inductor", module="", cause="fusion", workaround="a = 1\nb = 2")
    results = [failing(name, triage=found) for name in "AB"] + [failing("C", triage=Triage())]
    lines = squeezed(summary(run(*results)))
    assert "Triage: fusion (2 cases)" in lines
    assert lines.count("stage: inductor") == lines.count("stage: not found") == 1
    text = squeezed(describe(results[0]).splitlines())
    assert {"module the model itself", "kernel not found", "workaround a = 1", "b = 2"} <= set(text)
    assert not any("--e2e-triage" in line for line in text)


def repeats(*runs):
    return [attempt(key("logits", 0.4 if failed else 1e-4), seed=seed) for seed, failed in runs]


@pytest.mark.parametrize(
    ("runs", "pattern"),
    [
        ([(0, 0), (1, 0)], "never failed"),
        ([(0, 1), (0, 1), (1, 1)], "fails every time (seeds 0, 1)"),
        ([(0, 1), (0, 0), (1, 0), (1, 0)], "differs from run to run on one seed (seed 0)"),
        ([(0, 0), (0, 0), (1, 1), (1, 1)], "fails on some seeds (seed 1)"),
        ([(0, 0), (1, 1)], "failed on seed 1; no failing seed ran twice"),
    ],
)
def test_repeats_are_told_apart_by_seed(runs, pattern):
    assert seed_pattern(repeats(*runs)).startswith(pattern)


def test_repeats_give_a_rate_with_its_interval():
    attempts = repeats(*((0, number < 3) for number in range(10)))
    repeated = result("m", *attempts, repeated=True, outcome=Outcome.FAILED)
    for text in (describe(repeated), "\n".join(summary(run(repeated)))):
        assert "3 of 10, 30% (95% interval 11% to 60%)" in text
    assert confidence_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_names_cannot_drive_the_terminal_or_the_ci_log():
    failure = failing("::warning::" + HOSTILE, "::error::x ##[error]y\x1b[2J")
    for line in [*describe(failure).splitlines(), *summary(run(failure))]:
        assert line.isprintable()
        assert not line.lstrip().startswith("::")
        assert "##[" not in line


def test_the_printed_command_survives_a_shell():
    failure = failing("it's $(a) `b` ;c")
    (line,) = (line for line in describe(failure).splitlines() if "Reproduce:" in line)
    assert shlex.split(line)[-1] == failure.case.id


@pytest.mark.parametrize(
    ("seconds", "ending"),
    [(None, "running"), (42, "about 42 s left"), (600, "10 min left"), (3900, "1 h 5 min left")],
)
def test_progress(seconds, ending):
    line = progress(3, 2, 10, seconds)
    assert line.startswith("3 of 10 done, 2 running")
    assert line.endswith(ending)


def test_a_failure_never_reads_as_within_its_bound():
    assert list(map(multiple, (0.96, 1.001, 1.04, 1.2))) == ["1.0x", "1.01x", "1.04x", "1.2x"]
