"""Variants are kept apart in rules, baselines, durations and shards."""

import pytest

from pytest_e2e_accuracy.case import MODES
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.baselines.update import update_baseline
from pytest_e2e_accuracy.selection.durations import Durations, load_durations, write_durations
from pytest_e2e_accuracy.selection.expectations import Expectations
from pytest_e2e_accuracy.selection.matrix import expand
from pytest_e2e_accuracy.selection.shards import take_shard
from pytest_e2e_accuracy.selection.suites import Suite
from pytest_e2e_accuracy.variants import VARIANTS, obstacle
from tests.selection.samples import SUITE, attempt, case, result

EVERY = ["", *VARIANTS]
WRONG = 'expect = "failure"\nstatus = "fail_accuracy"\nreason = "why"\n'


def excused(expectations, *keys, **settings):
    """The variants in which a wrong result is expected."""
    wrong = attempt("fail_accuracy", *keys)
    cases = (case(variant=variant, **settings) for variant in EVERY)
    return [c.variant for c in cases if expectations.for_case(c, {}).expects(wrong)]


@pytest.fixture
def rule(tmp_path):
    def load(line):
        (path := tmp_path / "rules.toml").write_text(f"[[rule]]\n{WRONG}{line}")
        return Expectations.load(SUITE, rules=[path])

    return load


@pytest.mark.parametrize(
    ("line", "variants"),
    [
        ("", EVERY),
        ('variant = "DDP"', ["ddp"]),
        ('variant = ["none", "ddp*"]', ["", "ddp", "ddp_static_graph"]),
        ('backend = "none"', ["eager_device", "export"]),
    ],
)
def test_the_variants_that_a_rule_is_about(rule, line, variants):
    assert excused(rule(line)) == variants


def test_a_backends_known_failure_does_not_excuse_the_devices_eager_kernels(rule):
    assert "eager_device" not in excused(rule('backend = "inductor"'))


@pytest.mark.parametrize(("typo", "meant"), [("dpp", "ddp"), ("cuda_graph*", "cudagraphs")])
def test_a_misspelt_variant_is_an_error(rule, typo, meant):
    with pytest.raises(InputError, match=f"toml:1: rule 1: unknown variant.*mean '{meant}'"):
        rule(f'variant = "{typo}"')


def test_a_key_is_expected_on_every_rank_unless_the_rule_names_one(rule):
    keys = ("rank0:w.grad", "rank1:w.grad")
    assert excused(rule('variant = "ddp"\nkeys = "w.grad"'), *keys) == ["ddp"]
    assert excused(rule('variant = "ddp"\nkeys = "rank1:w.grad"'), keys[1]) == ["ddp"]
    assert excused(rule('keys = "rank1:w.grad"'), *keys) == []


@pytest.mark.parametrize("in_folder", [True, False])
@pytest.mark.parametrize(
    ("stem", "variant"),
    [
        ("inductor_export_training", ""),
        ("ddp_inductor_export_training", "ddp"),
        ("ddp_static_graph_inductor_export_training", "ddp_static_graph"),
        ("cpu_inductor_freezing_export_training", "freezing"),
        ("aot_inductor_export_training", "aot_inductor"),
    ],
)
def test_a_baseline_speaks_only_of_the_variant_in_its_name(tmp_path, in_folder, stem, variant):
    (path := tmp_path / f"{stem}.csv").write_text("name,accuracy\nNet,fail_accuracy\n")
    suite = Suite("export", "builder")  # A user's folder may be named as a variant is.
    expectations = Expectations.load(suite, baseline=tmp_path if in_folder else path)
    assert excused(expectations, suite="export") == [variant]


def test_a_variant_that_would_run_without_a_baseline_is_named(tmp_path):
    (path := tmp_path / "known.csv").write_text("name,accuracy\nNet,OOM\n")
    cases = expand(case(), ["Net"], ["float32"], MODES, ["", "ddp", "cudagraphs"])
    assert Expectations.load(SUITE, baseline=path).notices_for(cases, "cpu", {}) == [
        f"{path}: no baseline for zoo_float32_training_ddp"
    ]


@pytest.mark.parametrize("name", ["new.csv", "folder"])
def test_an_update_records_each_variant_apart(tmp_path, name):
    def record(*wrong):
        statuses = {v: "fail_accuracy" if v in wrong else "pass" for v in EVERY}
        changes = update_baseline(path, [result(case(variant=v), s) for v, s in statuses.items()])
        assert excused(Expectations.load(SUITE, baseline=path)) == list(wrong)
        return changes

    path = tmp_path / name
    record("ddp", "dynamic")
    [change] = record("ddp")
    assert change.endswith(": Net dynamic float32: fail_accuracy -> pass")


def test_an_update_never_writes_a_variant_into_plain_compilings_row(tmp_path):
    (path := tmp_path / "known.csv").write_text("name,accuracy\nNet,pass\n")
    wrong = result(case(variant="ddp"), "fail_accuracy")
    skips = [result(case(model, variant="export"), "skipped") for model in "ABC"]
    assert update_baseline(path, [result(case(), "pass"), wrong, *skips]) == [
        f"zoo_float32_training_ddp: not recorded: {path} is for another suite, dtype, mode, "
        "device or variant",
        "3 skipped: not recorded",
    ]
    with pytest.raises(InputError, match="none of the results"):
        update_baseline(path, [wrong])
    assert path.read_text() == "name,accuracy\nNet,pass\n"


def test_a_variant_takes_a_multiple_of_plain_compilings_time(tmp_path):
    seconds = {case("A"): 10, case("B"): 30, case("A", variant="ddp"): 40}
    write_durations(
        path := tmp_path / "d.csv", [result(c, "pass", seconds=s) for c, s in seconds.items()]
    )
    estimate = load_durations(path).estimate
    assert [estimate(c) for c in seconds] == pytest.approx(list(seconds.values()))
    assert estimate(case("B", variant="ddp")) == pytest.approx(120)
    assert estimate(case("B", variant="dynamic")) == pytest.approx(30)
    assert estimate(case("A", dtype="float16")) == pytest.approx(10)
    assert estimate(case("A", variant="export")) < 1


@pytest.mark.parametrize(
    ("models", "variants", "sizes"),
    [("ABCD", ["", "cudagraphs"], [2, 3, 3]), ("A", ["ddp", "export"], [1, 1, 0])],
)
def test_no_shard_gets_only_cases_that_will_be_skipped(models, variants, sizes):
    cases = expand(case(), models, ["float32"], MODES, variants)
    shards = [take_shard(cases, (number, 3), Durations()) for number in (1, 2, 3)]
    assert sorted(c.id for shard in shards for c in shard) == sorted(c.id for c in cases)
    assert [sum(not obstacle(c) for c in shard) for shard in shards] == sizes
    assert [bool(shard) for shard in shards] == list(map(bool, sizes))
