"""Denoisers and autoencoders of the diffusers library, built from their published configs."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.extras import lack_of
from pytest_e2e_accuracy.suites import weights
from pytest_e2e_accuracy.suites.diffusers.catalog import Architecture, find, rows
from pytest_e2e_accuracy.suites.diffusers.inputs import Shape, draw_inputs
from pytest_e2e_accuracy.suites.diffusers.memory import count_activations
from pytest_e2e_accuracy.suites.workload import Footprint, Workload, other_length

BATCH = 2
PADDED_SHARES = (0.25, 0.4)
"""How much of the last prompt is padding, in the first and the second call."""


def validate(case: Case) -> None:
    if lack := lack_of("diffusers"):
        raise InputError(f"the suite diffusers {lack}")
    if case.attention:
        raise InputError("--e2e-attention applies only to transformers models")
    if case.pretrained:
        raise InputError(
            "the suite diffusers has only random weights: in place of --e2e-pretrained, "
            "load yours in the build() of a .py file, and give that to --e2e-suite"
        )


def build(case: Case) -> Workload:
    architecture = _architecture(case)
    model = _instantiate(architecture, case.device)
    weights.set_unit_gains(model)
    weights.amplify(model, architecture.amplify)
    weights.add_noise_to_constants(model)
    first, second = (draw_inputs(model, _shape(architecture, case, s)) for s in PADDED_SHARES)
    return Workload(model, first, second, partial(draw_inputs, model, _resized(architecture, case)))


def footprint(case: Case) -> Footprint:
    architecture = _architecture(case)
    model = _instantiate(architecture, "meta")
    with torch.device("meta"):
        inputs = draw_inputs(model, _shape(architecture, case, PADDED_SHARES[0]))
        activations = count_activations(model, inputs, training=case.training)
    sizes = [parameter.numel() for parameter in model.parameters()]
    return Footprint(sum(sizes), activations, max(sizes))


def warm_up() -> None:
    if not lack_of("diffusers"):
        import diffusers

        for row in rows().values():
            getattr(diffusers, row["class"], None)


def _architecture(case: Case) -> Architecture:
    validate(case)
    return find(case.model, case.size)


def _instantiate(architecture: Architecture, device: str) -> Any:
    with torch.device(device):
        # Some tables of positions are made in float64.
        return architecture.model_class(**architecture.config).float()


def _shape(architecture: Architecture, case: Case, padded_share: float) -> Shape:
    return Shape(case.batch_size or BATCH, architecture.grid, architecture.tokens, padded_share)


def _resized(architecture: Architecture, case: Case) -> Shape:
    grid, tokens = architecture.grid, architecture.tokens
    if architecture.fixed != "grid":
        # About half as wide, and still in whole patches.
        grid = (*grid[:-1], 4 * math.ceil(grid[-1] / 8))
    if architecture.fixed != "tokens":
        tokens = other_length(tokens)
    return Shape((case.batch_size or BATCH) + 1, grid, tokens, PADDED_SHARES[0])
