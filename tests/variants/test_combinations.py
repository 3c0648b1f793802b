"""Variants joined by `+`."""

import itertools

import pytest
import torch
from torch import nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.baselines.lookup import Baseline
from pytest_e2e_accuracy.selection.matrix import parse_variants
from pytest_e2e_accuracy.selection.rules.from_toml import read_toml_rules
from pytest_e2e_accuracy.variants import VARIANTS, conflict, obstacle, reach, simpler
from tests.checker.support import Model, check, plain
from tests.plugin.project import GOOD, OUTPUTS, TRAINING, WRONG, Project
from tests.variants.support import Stack, planting, sequences

_DEAR = {"aot_inductor", "freezing", "max_autotune", "cpp_wrapper", "generate", "warm_cache"}
_NEED_ATTENTION = {"flex_attention"}
_ON_RANKS = {name for name, row in VARIANTS.items() if row.has_ranks}


def quick_pairs():
    quick = [name for name in VARIANTS if name not in _DEAR | _NEED_ATTENTION | _ON_RANKS]
    for pair in itertools.combinations(quick, 2):
        cases = (
            Case("", "", "float32", m, "+".join(pair), device="cpu")
            for m in ("training", "inference")
        )
        yield from ((case.variant, case.mode) for case in cases if not obstacle(case))


def convolutions():
    layers = (nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()) for _ in range(2))
    return nn.Sequential(*layers), torch.randn(2, 4, 9, 17)


@pytest.mark.parametrize(("variant", "mode"), quick_pairs())
def test_each_part_of_a_pair_shows_its_effect(variant, mode):
    attempt = check(*convolutions(), variant=variant, mode=mode, backend="aot_eager")
    assert attempt.status == "pass", attempt.message
    assert len(attempt.notes) == 2


@pytest.mark.thorough
def test_three_settings_of_inductor_at_once():
    variant = "cpp_wrapper+max_autotune+freezing"
    attempt = check(Model(plain, 32), torch.randn(16, 32), variant=variant, backend="inductor")
    assert attempt.status == "pass", attempt.message
    assert [note.split()[0] for note in attempt.notes] == ["Frozen", "Operators", "Graphs"]


def test_one_part_without_effect_spoils_the_pass():
    attempt = check(*convolutions(), variant="dynamic+channels_last", compile={"dynamic": False})
    assert attempt.status == "not_compiled"
    assert attempt.message.startswith("dynamic had no effect")
    assert attempt.notes[0].startswith("Channels-last tensors given")


def test_a_fault_that_needs_both_parts_is_caught():
    def wrong_when_recomputed_at_any_size(node):
        if node.target is torch.ops.aten.tanh.default and isinstance(
            node.meta["val"].shape[0], torch.SymInt
        ):
            node.target = torch.ops.aten.sigmoid.default

    backend = planting(backward=wrong_when_recomputed_at_any_size)
    statuses = [
        check(Stack(), sequences(), variant=variant, mode="training", backend=backend).status
        for variant in ("dynamic", "checkpointing", "dynamic+checkpointing")
    ]
    assert statuses == ["pass", "pass", "fail_accuracy"]


def test_a_combination_has_one_spelling_and_a_clash_is_refused():
    typed = " Checkpointing + dynamic,dynamic+checkpointing,none+ddp+ddp"
    assert parse_variants(typed) == ["dynamic+checkpointing", "ddp"]
    assert conflict("ddp+cudagraphs") is None
    assert conflict("fsdp+tensor_parallel+lora+flex_attention") is None
    assert "quantised weights" in conflict("tensor_parallel+int8_dynamic")
    for text, reason in {
        "freezing+ddp": "ddp and freezing cannot be combined: the first is for training",
        "export+dynamic": "export does not go through torch.compile",
        "tensor_parallel+ddp": "each has its own way to run the model",
        "tensor_parallel+generate": "each has its own way to run the model",
        "dynamic+": "unknown variant ''",
        "all+dynamic": "unknown variant 'all'",
    }.items():
        with pytest.raises(InputError, match=reason):
            parse_variants(text)


def test_triage_tries_the_simplest_first_and_goes_as_deep_as_each_part_allows():
    assert simpler("dynamic+checkpointing") == ["", "checkpointing", "dynamic"]
    assert simpler("ddp_static_graph") == ["", "ddp"]
    assert simpler("export+channels_last") == ["export"]
    assert (reach("dynamic+checkpointing"), reach("ddp+cudagraphs")) == ("kernel", "stage")


def test_a_rule_speaks_of_each_combination_that_has_its_variant(tmp_path):
    text = '[[rule]]\nexpect = "skip"\nreason = "r"\nvariant = "{}"\n'
    names = ("none", "dynamic", "Checkpointing+dynamic", "ddp")
    (path := tmp_path / "rules.toml").write_text("".join(map(text.format, names)))
    matched = {
        variant: [
            rule.applies_to(Case("s", "m", variant=variant), {}) for rule in read_toml_rules(path)
        ]
        for variant in ("dynamic", "ddp+dynamic+checkpointing")
    }
    assert list(matched.values()) == [[False, True, False, False], [False, True, True, True]]


def test_ids_files_and_the_reproduce_command_follow(tmp_path):
    project, variant = Project(tmp_path, good=GOOD, wrong=WRONG), "ddp+dynamic+checkpointing"
    typed = "--e2e-variant=checkpointing+dynamic+ddp"
    project.run(*TRAINING, *OUTPUTS, "--e2e-csv=csv", typed).assert_outcomes(passed=1, failed=1)
    good, wrong = project.cases().values()
    assert wrong["id"] == f"models_float32_training_{variant}::wrong"
    notes = [note.split()[0] for note in good["attempts"][0]["notes"]]
    assert notes == ["2", "Graphs", "Checkpointed", "Graphs,"]
    assert (tmp_path / "e2e-artifacts" / wrong["id"].replace("::", "/")).is_dir()
    assert (tmp_path / "csv" / variant).is_dir()

    again = project.run(*wrong["reproduce"].split()[1:], "--collect-only", "-q")
    assert again.outlines[0] == wrong["id"]
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / f"{variant}_models_training.csv").write_text("name,accuracy\nwrong,crash")
    baseline = Baseline(tmp_path / "base", "models", print)
    found = [baseline.file_for(Case("models", "wrong", variant=v)) for v in (variant, "ddp")]
    assert [bool(file) for file in found] == [True, False]
