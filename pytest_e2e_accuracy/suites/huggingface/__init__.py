"""Models of the transformers library, built from their config."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.suites import weights
from pytest_e2e_accuracy.suites.huggingface.catalog import Architecture, find
from pytest_e2e_accuracy.suites.huggingface.inputs import draw_inputs
from pytest_e2e_accuracy.suites.huggingface.memory import count_activations
from pytest_e2e_accuracy.suites.huggingface.shrink import parts, shrink
from pytest_e2e_accuracy.suites.workload import Footprint, Workload

BATCH = 2
TINY_LENGTH = 21
PADDED_SHARES = (0.25, 0.4)
"""How much of the last sample is padding, in the first and the second call."""
RANDOM_CONTROL_FLOW = ("layerdrop", "encoder_layerdrop", "decoder_layerdrop")


def build(case: Case) -> Workload:
    architecture = _architecture(case)
    with torch.device(case.device):
        model = _instantiate(architecture, case)
    weights.limit_gains(model)
    weights.add_noise_to_constants(model)
    first, second = (draw_inputs(model, BATCH, architecture.length, s) for s in PADDED_SHARES)
    return Workload(model, first, second)


def footprint(case: Case) -> Footprint:
    architecture = _architecture(case)
    with torch.device("meta"):
        model = _instantiate(architecture, case)
    return Footprint(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        activations=count_activations(model, BATCH, architecture.length, training=case.training),
    )


def warm_up() -> None:
    """Imports what all models share. Touches no device."""
    for family in ("bert", "llama"):
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def _architecture(case: Case) -> Architecture:
    real = find(case.model)
    length = TINY_LENGTH if case.size == "tiny" else real.length
    return dataclasses.replace(real, config=shrink(real.config, case.size), length=length)


def _instantiate(architecture: Architecture, case: Case) -> Any:
    config, task = architecture.config, architecture.model_class.__name__
    for part in parts(config):
        settings: dict[str, Any] = dict.fromkeys(RANDOM_CONTROL_FLOW, 0.0)
        settings["use_cache"] = not case.training
        if task.endswith(("ForCausalLM", "LMHeadModel")):
            settings["is_decoder"] = True
        if "Classification" in task and getattr(part, "pad_token_id", None) is None:
            settings["pad_token_id"] = 0
        for key, value in settings.items():
            if hasattr(part, key):
                setattr(part, key, value)
    if case.attention:
        config._attn_implementation = case.attention
    # Grouped products have no float64, and batched ones copy an expert's weights for each token.
    config._experts_implementation = "batched_mm" if case.size == "tiny" else "eager"
    return architecture.model_class(config)
