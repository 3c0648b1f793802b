"""Flex attention: transformers', and in place of `scaled_dot_product_attention`."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.nn import functional as F
from torch.nn.attention import flex_attention
from transformers import BertConfig, BertModel

from pytest_e2e_accuracy import variants
from pytest_e2e_accuracy.checker.model.other_inputs import all_fresh_inputs
from pytest_e2e_accuracy.torch_compat import inductor, precompiled
from tests.checker.support import Model, check
from tests.variants.support import sequences

pytestmark = pytest.mark.filterwarnings("ignore:.*(flex_attention called|_compile flag)")


def attending(*kinds):
    def forward(model, x, padding):
        q = model.linear(x).unflatten(-1, (4, 6)).transpose(1, 2)
        k, v = x.unflatten(-1, (2, 2, 6)).permute(2, 0, 3, 1, 4)
        masks = {
            "causal": {"is_causal": True},
            "padded": {"attn_mask": padding[:, None, None], "scale": 0.3},
            "biased": {"attn_mask": x[:, None, :, :21]},
        }
        return [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **masks[n]) for n in kinds]

    return Model(forward), sequences(), torch.arange(21) < torch.tensor([[21], [13]])


def bert():
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_attention_heads": 2}
    model = BertModel(
        BertConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.2, **sizes)
    )
    return model, torch.randint(50, (2, 9)), (torch.arange(9) < torch.tensor([[9], [5]])).long()


def changing(changes):
    """`aot_eager`, with another result of some of the functions that the operators are given."""

    def backend(graph, example_inputs):
        functions = dict(graph.named_children())
        for name in changes.keys() & functions.keys():
            function, change = functions[name], changes[name]
            output = function.graph.output_node()
            with function.graph.inserting_before(output):
                output.args = (change(function.graph, output.args[0]),)
            function.recompile()
        return aot_eager(graph, example_inputs)

    return backend


def test_inductors_kernel_stands_in_for_sdpa():
    attempt = check(*attending("padded"), variant="flex_attention", backend="inductor")
    assert attempt.status == "pass", attempt.message
    assert attempt.notes[-1].startswith("Flex attention operators in compiled graphs: 1,")


def test_a_wrong_score_or_mask_fails_where_it_is():
    wrong = {
        "score_mod_1": lambda graph, score: graph.call_method("mul", (score, 1.01)),
        "mask_fn_0": lambda graph, seen: graph.call_method("__or__", (seen, True)),
    }
    model = attending("causal", "biased", "causal", "biased")
    attempt = check(*model, variant="flex_attention", backend=changing(wrong))
    assert set(attempt.failing_keys) == {"output.0", "output.1"}, attempt.message


def test_transformers_trains_with_torchs_refusal_of_a_cpu_lifted(monkeypatch):
    """As near to a card as a CPU gets: all but Inductor has a backward here."""
    row = variants.VARIANTS["flex_attention"]
    monkeypatch.setitem(variants.VARIANTS, "flex_attention", replace(row, conditions=()))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda query, key, value: None)
    attempt = check(*bert(), variant="flex_attention", mode="training", backend="aot_eager")
    assert (attempt.status, attempt.dropout) == ("pass", "live"), attempt.message
    assert "Attention layers have no dropout: flex attention has none." in attempt.notes
    assert not any("stands in" in note for note in attempt.notes)


def test_a_block_mask_among_the_inputs_is_the_same_in_every_call():
    mask = flex_attention.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 300, 300, "cpu")
    x, later = all_fresh_inputs((torch.ones(3), {"mask": mask}), survives_refusal=True)
    assert not x.equal(torch.ones(3))
    assert later["mask"].kv_indices.equal(mask.kv_indices)
    assert later["mask"].kv_num_blocks.equal(mask.kv_num_blocks)


def test_the_references_do_not_compile_a_block_mask():
    code = []
    with inductor.watch_generated_code(code.append), precompiled.ignored():
        mask = flex_attention.create_block_mask(
            lambda b, h, row, column: row >= column, 1, 1, 9, 9, "cpu", _compile=True
        )
    assert (mask.shape, code) == ((1, 1, 9, 9), [])
