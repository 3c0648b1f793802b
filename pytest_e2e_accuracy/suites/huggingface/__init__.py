"""Models of the transformers library: by class name, by hub id or from a folder."""

from __future__ import annotations

import dataclasses
import importlib
from functools import partial
from typing import Any

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.suites import weights
from pytest_e2e_accuracy.suites.huggingface import configs, hub
from pytest_e2e_accuracy.suites.huggingface.catalog import Architecture, find
from pytest_e2e_accuracy.suites.huggingface.inputs import Shape, draw_inputs, main_input
from pytest_e2e_accuracy.suites.huggingface.memory import count_activations
from pytest_e2e_accuracy.suites.huggingface.shrink import TINY_STAGED_IMAGE, shrink
from pytest_e2e_accuracy.suites.huggingface.tables import row
from pytest_e2e_accuracy.suites.workload import (
    Footprint,
    UnavailableModelError,
    Workload,
    other_length,
)
from pytest_e2e_accuracy.variants import parts

BATCH = 2
IMAGE_BATCH = 4
"""Batch norm over two samples gives the same output whatever they are."""
TINY_LENGTH = 21
PADDED_SHARES = (0.25, 0.4)
"""How much of the last sample is padding, in the first and the second call."""
SERVED = ("export", "aot_inductor")
"""These variants get no labels: a served model has none, and some label checks do not export."""
# Randomness that decides what runs, or that is not torch's, cannot be the same in three runs.
UNREPEATABLE = {
    "layerdrop": 0.0,
    "encoder_layerdrop": 0.0,
    "decoder_layerdrop": 0.0,
    "speech_encoder_layerdrop": 0.0,
    "apply_spec_augment": False,
    "router_jitter_noise": 0.0,
}


def validate(case: Case) -> None:
    weights.require_room_for_pretrained(case)


def build(case: Case) -> Workload:
    architecture = _architecture(case)
    if case.pretrained:
        model = hub.load_weights(case.model, architecture.model_class, architecture.config)
    else:
        # Some classes make a few tensors on the CPU whatever the default device.
        model = _instantiate(architecture, case.device).to(case.device)
    # Left unset, it means the same, but with a warning that breaks the graph.
    model.loss_type = getattr(model, "loss_type", None) or "ForCausalLM"
    first, second = (
        draw_inputs(
            model,
            Shape(_batch(model, case), architecture.length, share),
            labelled=not set(parts(case.variant)) & set(SERVED),
        )
        for share in _padded_shares(model, architecture.length)
    )
    if not case.pretrained:
        weights.randomise(
            model, lambda: model(**{name: value.to(case.device) for name, value in first.items()})
        )
        if case.size != "tiny":
            weights.amplify(model, row("families", model.config.model_type).get("amplify", {}))
    length = other_length(architecture.length)
    resized = Shape(_batch(model, case) + 1, length, _padded_shares(model, length)[0])
    return Workload(model, first, second, partial(draw_inputs, model, resized))


def footprint(case: Case) -> Footprint:
    architecture = _architecture(case)
    model = _instantiate(architecture, "meta")
    return Footprint(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        activations=count_activations(
            model, _batch(model, case), architecture.length, training=case.training
        ),
        largest_weight=max(parameter.numel() for parameter in model.parameters()),
    )


def warm_up() -> None:
    """Imports what all models share. Touches no device."""
    for family in ("bert", "llama"):
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def _instantiate(architecture: Architecture, device: str) -> Any:
    try:
        with torch.device(device):
            return architecture.model_class(architecture.config)
    except ImportError as error:
        raise UnavailableModelError(" ".join(str(error).split())) from error


def _padded_shares(model: Any, length: int) -> list[float]:
    """A window of padding alone attends to nothing, and a norm of those zeros overflows float16."""
    window = configs.settings(model.config.get_text_config()).get("sliding_window")
    most = (window - 0.5) / length if isinstance(window, int) and window > 0 else 1.0
    return [share * min(1.0, most / max(PADDED_SHARES)) for share in PADDED_SHARES]


def _batch(model: Any, case: Case) -> int:
    return case.batch_size or (IMAGE_BATCH if main_input(model) == "pixel_values" else BATCH)


def _architecture(case: Case) -> Architecture:
    validate(case)
    real = find(case.model, published=case.pretrained)
    config = shrink(real.config, case.size)
    _adapt(config, real.model_class.__name__, case)
    takes_images = real.model_class.main_input_name == "pixel_values"
    if case.size == "tiny" and takes_images and not configs.first_setting(config, "image_size"):
        config.image_size = TINY_STAGED_IMAGE  # A convolutional model takes any, so names none.
    length = TINY_LENGTH if case.size == "tiny" else real.length
    return dataclasses.replace(real, config=config, length=length)


def _adapt(config: Any, task: str, case: Case) -> None:
    for part in configs.parts(config):
        settings: dict[str, Any] = UNREPEATABLE | ({"use_cache": False} if case.training else {})
        if (
            task.endswith(("ForCausalLM", "LMHeadModel", "WithLMHead", "Decoder"))
            and part is config
        ):
            settings["is_decoder"] = True
            if "decoder_layers" in vars(part):  # The cache takes its depth from the encoder's.
                settings["encoder_layers"] = part.decoder_layers
        # Classifiers find a sample's last token by the padding after it.
        if "Classification" in task and getattr(part, "pad_token_id", None) is None:
            part.pad_token_id = 0
        for key, value in settings.items():
            if key in vars(part):
                setattr(part, key, value)
    # A classifier would store this in its first call, and so be compiled again for the second.
    if "Classification" in task and config.problem_type is None:
        is_regression = config.num_labels == 1
        config.problem_type = "regression" if is_regression else "single_label_classification"
    if case.attention:
        config._attn_implementation = case.attention
    # Grouped products have no float64, and batched ones copy an expert's weights for each token.
    config._experts_implementation = "batched_mm" if case.size == "tiny" else "eager"
