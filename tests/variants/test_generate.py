from dataclasses import replace

import pytest
import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.attempt import Given, check_case
from pytest_e2e_accuracy.supervision import Supervision
from tests.variants.support import planting, replacing


def run(model, variant="generate", backend="eager"):
    builder = "pytest_e2e_accuracy.suites.huggingface"
    case = Case("huggingface", model, "float32", "inference", variant, builder=builder)
    return check_case(replace(case, device="cpu"), Supervision(), Given(backend=backend))


@pytest.mark.parametrize("model", ["LlamaForCausalLM", "BartForConditionalGeneration"])
def test_the_logits_of_each_step_are_judged(model):
    attempt = run(model)
    assert attempt.status == "pass", attempt.message
    outputs = [found.key for found in attempt.findings if found.kind == "output"]
    assert outputs == [f"logits.token_{n}" for n in (1, 2, 3, 4)]


def test_a_lost_write_to_the_cache_shows_only_in_decoding():
    def loses_single_tokens(cache, dim, index, source):
        return cache.clone() if len(index) == 1 else cache.index_copy(dim, index, source)

    faulty = planting(replacing(torch.ops.aten.index_copy.default, loses_single_tokens))
    assert run("GPT2LMHeadModel", "", faulty).status == "pass"
    attempt = run("GPT2LMHeadModel", "generate", faulty)
    assert sorted(attempt.failing_keys) == [f"logits.token_{n}" for n in (2, 3, 4)]


def test_a_model_without_a_cache_is_skipped():
    attempt = run("OpenAIGPTLMHeadModel")
    assert (attempt.status, attempt.message) == (
        "skipped",
        "generate does not apply: the model decodes without a cache",
    )


def test_it_combines_with_other_shapes():
    attempt = run("LlamaForCausalLM", "dynamic+generate")
    assert attempt.status == "pass", attempt.message
    assert [note.split()[0] for note in attempt.notes] == ["Compiled", "Graphs"]
