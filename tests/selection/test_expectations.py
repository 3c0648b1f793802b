from dataclasses import replace

import pytest

from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.selection.expectations import Expectation, Expectations
from pytest_e2e_accuracy.selection.rules.rule import Expect, Rule
from tests.selection.samples import SUITE, attempt, case

PASS = Rule()
FLAKY = Rule(Expect.FLAKY, "a race")
CRASH = Rule(Expect.FAILURE, "a bad store", statuses=(Status.CRASH,))


def rule(expect, *lines):
    return "\n".join(["[[rule]]", f"expect = '{expect}'", "reason = 'why'", *lines, ""])


@pytest.fixture
def load(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    def load(*user, baseline=None, shipped=None, default_rules=True):
        return Expectations.load(
            replace(SUITE, rules=shipped and write("shipped.toml", shipped)),
            rules=[write(f"user{number}.toml", text) for number, text in enumerate(user)],
            baseline=baseline and write("zoo_training.csv", f"name,accuracy\n{baseline}"),
            default_rules=default_rules,
        )

    return load


@pytest.mark.parametrize(
    ("expected", "statuses", "after_reruns", "after_repeats"),
    [
        (PASS, "pass", "passed", "passed"),
        (PASS, "inconclusive", "failed", "failed"),
        (PASS, "skipped", "skipped", "skipped"),
        (PASS, "crash skipped", "failed", "failed"),
        (PASS, "crash pass", "flaky", "failed"),
        (FLAKY, "pass", "passed", "passed"),
        (FLAKY, "fail_accuracy pass", "flaky", "failed"),
        (FLAKY, "fail_accuracy fail_accuracy", "failed", "failed"),
        (CRASH, "crash", "expected_failure", "expected_failure"),
        (CRASH, "timeout", "failed", "failed"),
        (CRASH, "pass", "newly_passing", "newly_passing"),
        (CRASH, "timeout pass", "flaky", "failed"),
        (CRASH, "timeout crash", "expected_failure", "failed"),
    ],
)
def test_outcomes(expected, statuses, after_reruns, after_repeats):
    attempts = [attempt(status) for status in statuses.split()]
    assert Expectation(expected).settle(case(), attempts).outcome == after_reruns
    assert Expectation(expected).settle(case(), attempts, repeated=True).outcome == after_repeats


def test_a_result_gives_the_reason():
    def reason(expected, status, **fields):
        return Expectation(expected).settle(case(), [attempt(status, **fields)]).reason

    assert reason(CRASH, "crash") == "a bad store"
    assert reason(CRASH, "timeout") == "expected crash instead: a bad store"
    assert reason(FLAKY, "skipped", message="not in this version") == "not in this version"


def test_users_rules_win_over_the_baseline_and_that_over_the_suites(load):
    def expected(*user, **sources):
        chosen = load(*user, shipped=rule("skip"), **sources).for_case(case(), {}).rule
        return chosen.expect, *chosen.statuses

    assert expected() == ("skip",)
    assert expected(default_rules=False) == ("pass",)
    assert expected(baseline="Net,OOM") == ("failure", "OOM")
    assert expected(baseline="Net,pass_due_to_skip") == ("pass",)
    assert expected(baseline="Other,OOM") == ("pass",)
    assert expected(rule("pass"), baseline="Net,OOM") == ("pass",)
    assert expected(rule("pass") + rule("flaky")) == ("flaky",)
    assert expected(rule("flaky"), rule("pass")) == ("pass",)


def test_a_baseline_for_training_leaves_inference_to_the_rules(load):
    expectations = load(baseline="Net,OOM", shipped=rule("skip"))
    assert expectations.for_case(case(mode="inference"), {}).skip


def test_a_flaky_mark_outlives_a_recorded_pass_but_not_a_recorded_failure(load):
    shipped = rule("flaky", "reruns = 5")
    assert load(baseline="Net,pass", shipped=shipped).for_case(case(), {}).reruns == 5
    assert load(baseline="Net,fail_accuracy", shipped=shipped).for_case(case(), {}).reruns == 0


@pytest.mark.parametrize(
    ("device", "size", "skipped_at"),
    [("cpu", "auto", "tiny"), ("cuda:0", "auto", "full"), ("cuda", "shallow", "shallow")],
)
def test_a_skip_goes_by_the_planned_size(load, device, size, skipped_at):
    for rule_size in ("tiny", "shallow", "full"):
        expectations = load(rule("skip", f"size = '{rule_size}'"))
        expectation = expectations.for_case(case(device=device, size=size), {})
        assert expectation.skip is (rule_size == skipped_at)


def test_an_expected_failure_goes_by_the_size_that_ran(load):
    expectations = load(
        rule("failure", "size = 'full'", "status = 'crash'")
        + rule("failure", "size = 'shallow'", "status = 'timeout'")
        + rule("skip", "size = 'shallow'")
    )
    on_card = case(device="cuda")
    expectation = expectations.for_case(on_card, {})
    assert expectation.expects(attempt("crash", size="full"))
    assert not expectation.expects(attempt("crash", size="shallow"))
    result = expectation.settle(on_card, [attempt("timeout", size="shallow")])
    assert (result.outcome, result.case.size) == ("expected_failure", "shallow")


def test_library_names_are_spelt_freely(load):
    expectations = load(rule("skip", "versions.pytorch_triton = '<4'"))
    assert expectations.for_case(case(), {"PyTorch-Triton": "3.5.0"}).skip


@pytest.mark.parametrize("marked", ["full", "shallow", "tiny"])
def test_a_flaky_mark_goes_by_the_size_that_ran(load, marked):
    expectation = load(rule("flaky", f"size = '{marked}'")).for_case(case(device="cuda"), {})
    assert expectation.reruns == 2
    for size in ("full", "shallow", "tiny"):
        assert expectation.after(attempt("fail_accuracy", size=size)).reruns == 2 * (size == marked)


@pytest.mark.parametrize(
    ("line", "notice"),
    [
        ("versions.torhc = '<3'", "since torhc is not installed; did you mean 'torch'?"),
        ("versions.triton = '<3'", "never applies here, since triton is not installed"),
        ("versions.acme = '<3'", "no range can hold acme's version 'nightly'"),
        ("device = 'gpu'", "the device 'gpu' is none of cpu, cuda, xpu,"),
        ("backend = 'inducter'", "no backend 'inducter'; did you mean 'inductor'?"),
        ("suite = 'hugginface'", "no suite 'hugginface'; did you mean 'huggingface'?"),
        ("versions.Torch = '<1'\ndevice = ['XPU:1', 'ipu']\nbackend = 'acme:compile'", None),
    ],
)
def test_a_slip_that_keeps_a_rule_from_matching_is_named(load, line, notice):
    expectations = load(rule("pass") + rule("skip", line))
    said = expectations.notices_for([case()], "ipu:0", {"torch": "2.13.0", "acme": "nightly"})
    assert ["user0.toml:4: rule 2: " in text and notice in text for text in said] == [True] * bool(
        notice
    )


def test_an_empty_rules_file_is_remarked(load):
    assert load("").notices[0].endswith("user0.toml: no rules in the file")
