from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.attempt import check_case
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite
from pytest_e2e_accuracy.suites import huggingface
from pytest_e2e_accuracy.suites.huggingface.catalog import find
from pytest_e2e_accuracy.suites.huggingface.shrink import shrink
from pytest_e2e_accuracy.suites.workload import UnavailableModelError, UnknownModelError
from pytest_e2e_accuracy.supervision import Supervision

GONE = "Speech2Text2ForCausalLM"
LISTED = [name for name in model_names(resolve_suite("huggingface")) if name != GONE]
# One for each way to derive inputs, labels or a config.
UNLISTED = [
    "ASTForAudioClassification",
    "BartForSequenceClassification",
    "BertForMultipleChoice",
    "BertForTokenClassification",
    "DeepseekV3ForCausalLM",
    "GitForCausalLM",
    "JambaForCausalLM",
    "Mamba2ForCausalLM",
    "ResNetForImageClassification",
    "Speech2TextForConditionalGeneration",
    "SwinForImageClassification",
    "ViTForImageClassification",
    "Wav2Vec2ForCTC",
]


def case(model, **settings):
    tiny = Case("huggingface", model, builder=huggingface.__name__, size="tiny", device="cpu")
    return replace(tiny, **settings)


def build(model, **settings):
    torch.manual_seed(0)
    return huggingface.build(case(model, **settings))


@pytest.mark.parametrize("name", LISTED + UNLISTED)
def test_a_tiny_model_trains_on_both_batches(name):
    workload = build(name)
    model = workload.module.train()
    for inputs in (workload.inputs, workload.second_inputs):
        loss = model(**inputs).loss
        loss.backward()
        assert 0 < loss < 1000
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    assert len(gradients) > 10
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert sum(p.numel() for p in model.parameters()) < 1e6
    assert all(p.min() < p.max() for p in model.parameters() if p.numel() > 1)
    assert {k: v.shape for k, v in workload.inputs.items()} == {
        k: v.shape for k, v in workload.second_inputs.items()
    }


def test_a_config_that_names_no_image_size_gets_a_small_image_at_tiny():
    assert build("ResNetForImageClassification").inputs["pixel_values"].shape[2:] == (96, 96)


@pytest.mark.parametrize(
    ("name", "millions", "length"),
    [
        ("AllenaiLongformerBase", 149, 1024),
        ("BartForConditionalGeneration", 406, 1024),
        ("BertForMaskedLM", 110, 512),
        ("CamemBert", 111, 512),
        ("DistillGPT2", 82, 512),
        ("GoogleFnet", 83, 512),
        ("OPTForCausalLM", 125, 2048),
        ("Qwen/Qwen2.5-0.5B-Instruct", 494, 128),
        ("Qwen/Qwen3-0.6B", 596, 128),
        ("Qwen/Qwen3.5-0.8B", 853, 128),
        ("T5Small", 61, 1024),
        ("YituTechConvBert", 106, 512),
        ("google/gemma-2-2b", 2614, 128),
        ("google/gemma-3-1b-it", 1000, 128),
        ("google/gemma-3-4b-it", 4300, 128),
        ("meta-llama/Llama-3.2-1B", 1236, 128),
        ("mistralai/Mistral-7B-Instruct-v0.3", 7248, 128),
        ("openai/gpt-oss-20b", 20915, 128),
        ("openai/whisper-large-v3-turbo", 809, 128),
        ("openai/whisper-tiny", 38, 128),
    ],
)
def test_full_size_is_the_published_one(name, millions, length):
    full = huggingface.footprint(case(name, size="full"))
    shallow = huggingface.footprint(case(name, size="shallow"))
    assert round(full.parameters / 1e6) == millions
    assert find(name).length == length
    assert 0 < shallow.parameters < full.parameters
    assert 0 < shallow.activations < full.activations


@pytest.mark.parametrize("name", ["RobertaForCausalLM", "CamemBert"])
def test_positions_that_start_after_the_padding_index_fit(name):
    found = find(name)
    assert found.config.pad_token_id + found.length < found.config.max_position_embeddings


def test_every_position_has_a_token_in_its_window_and_the_padding_still_changes():
    workload = build("google/gemma-3-4b-it")
    masks = (inputs["attention_mask"] for inputs in (workload.inputs, workload.second_inputs))
    first, second = (int((mask == 0).sum()) for mask in masks)
    assert 0 < first < second < workload.module.config.text_config.sliding_window


def test_shallow_keeps_the_width_and_every_kind_of_layer():
    gemma = shrink(find("google/gemma-3-4b-it").config, "shallow").text_config
    assert gemma.layer_types == ["sliding_attention", "full_attention"]
    assert (gemma.hidden_size, gemma.sliding_window) == (2560, 1024)
    deepseek = shrink(find("DeepseekV3ForCausalLM").config, "shallow")
    assert (deepseek.num_hidden_layers, deepseek.first_k_dense_replace) == (2, 1)
    bamba = shrink(find("BambaForCausalLM").config, "shallow")
    assert (bamba.num_hidden_layers, bamba.attn_layer_indices) == (2, [1])
    assert shrink(find("GPTNeoForCausalLM").config, "shallow").attention_layers == [
        "global",
        "local",
    ]


def test_tiny_has_tails_grouped_heads_and_a_window_that_cuts():
    workload = build("google/gemma-2-2b")
    config, length = workload.module.config, workload.inputs["input_ids"].shape[1]
    assert all(size % 8 for size in (config.hidden_size, config.intermediate_size, length))
    assert 1 < config.num_key_value_heads < config.num_attention_heads
    assert config.sliding_window < length


def test_one_sample_is_padded_and_differently_in_each_batch():
    workload = build("BertForMaskedLM")
    lengths = []
    for inputs in (workload.inputs, workload.second_inputs):
        lengths.append(inputs["attention_mask"].sum(dim=1).tolist())
        assert torch.equal(inputs["labels"] == -100, inputs["attention_mask"] == 0)
    assert lengths == [[21, 16], [21, 13]]


def test_the_seed_decides_weights_and_inputs():
    first, again = build("DistillGPT2"), build("DistillGPT2")
    other = huggingface.build(case("DistillGPT2"))
    torch.testing.assert_close(first.module.state_dict(), again.module.state_dict(), rtol=0, atol=0)
    assert torch.equal(first.inputs["input_ids"], again.inputs["input_ids"])
    assert not torch.equal(first.inputs["input_ids"], other.inputs["input_ids"])


def test_dropout_stays_and_layer_drop_goes():
    config = build("M2M100ForConditionalGeneration").module.config
    assert (config.dropout, config.encoder_layerdrop, config.decoder_layerdrop) == (0.1, 0, 0)


def test_a_causal_model_cannot_see_ahead():
    workload = build("RobertaForCausalLM", mode="inference")
    model, inputs = workload.module.eval(), workload.inputs
    before = model(**inputs)
    inputs["input_ids"][0, -1] = 100
    after = model(**inputs)
    assert torch.equal(before.logits[0, :-1], after.logits[0, :-1])
    assert not torch.equal(before.logits[0, -1], after.logits[0, -1])


@pytest.mark.parametrize(("mode", "outputs"), [("inference", 3), ("training", 2)])
def test_the_cache_is_an_output_in_inference(mode, outputs):
    workload = build("DistillGPT2", mode=mode)
    assert len(workload.module(**workload.inputs)) == outputs


def test_batch_size_and_attention_are_the_users_choice():
    workload = build("BertForMaskedLM", batch_size=5, attention="eager")
    assert {len(value) for value in workload.inputs.values()} == {5}
    assert workload.module.config._attn_implementation == "eager"


def elements_saved_for_backward(model, inputs):
    weights = {p.untyped_storage() for p in model.parameters()}
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(**inputs)
    return sum(tensor.numel() for storage, tensor in saved.items() if storage not in weights)


def test_the_estimate_of_activations_is_near_what_autograd_saves():
    workload = build("BertForMaskedLM", attention="eager")
    elements = elements_saved_for_backward(workload.module.train(), workload.inputs)
    assert 0.8 < huggingface.footprint(case("BertForMaskedLM")).activations / elements < 2


def test_so_it_is_where_a_long_encoder_feeds_a_short_decoder():
    whisper = case("openai/whisper-large-v3-turbo", size="full", attention="eager")
    architecture = huggingface._architecture(whisper)
    with FakeTensorMode():
        model = architecture.model_class(architecture.config).eval()
        tokens = torch.zeros(2, architecture.length, dtype=torch.long)
        inputs = {"input_features": torch.empty(2, 128, 3000), "decoder_input_ids": tokens}
        elements = elements_saved_for_backward(model, inputs)
    assert 1 < huggingface.footprint(whisper).activations / elements < 1.5


def test_a_typo_is_told_from_a_model_that_transformers_lacks():
    with pytest.raises(UnknownModelError, match="did you mean 'AlbertForMaskedLM'"):
        build("AlbertForMaskLM")
    with pytest.raises(UnknownModelError, match="no model is called 'BertConfig'"):
        build("BertConfig")
    with pytest.raises(UnavailableModelError, match=f"transformers .* has no {GONE}"):
        build(GONE)


@pytest.mark.thorough
def test_a_mixture_of_experts_gets_a_verdict_in_one_graph():
    attempt = check_case(case("openai/gpt-oss-20b", backend="aot_eager"), Supervision())
    assert attempt.status is Status.PASS, attempt.message
    assert attempt.compilation["graphs"] == 1
    assert "model.layers.0.mlp.router.weight.grad" in {finding.key for finding in attempt.findings}


def test_a_model_whose_label_checks_depend_on_data_is_exported_without_labels():
    attempt = check_case(
        case("Wav2Vec2BertForCTC", mode="inference", variant="export"), Supervision()
    )
    assert attempt.status is Status.PASS, attempt.message
    assert [finding.key for finding in attempt.findings] == ["logits"]


def test_a_decoder_that_is_deeper_than_its_unused_encoder_has_a_whole_cache(monkeypatch):
    def deeper(config, size):
        config = shrink(config, size)
        config.decoder_layers = config.encoder_layers + 1
        return config

    monkeypatch.setattr(huggingface, "shrink", deeper)
    workload = build("BlenderbotForCausalLM", mode="inference")
    cache = workload.module.eval()(**workload.inputs).past_key_values
    assert len(cache.layers) == len(workload.module.model.decoder.layers) == 3
