"""Makes a freshly initialised model one in which a fault shows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError

NOISE = 0.1
"""Zero biases and unit scales would hide a kernel that drops them."""
BATCH_NORM_SHIFT = 1.0
"""Centred on the activation's kink, each layer amplifies rounding errors by about a fifth."""


def require_room_for_pretrained(case: Case) -> None:
    if case.pretrained and case.size == "tiny":
        raise InputError("pretrained weights do not fit the size tiny: give --e2e-size=full")


def randomise(module: nn.Module, forward: Callable[[], object]) -> None:
    """`forward` runs the module once; it is called only if the module has batch norms."""
    _limit_gains(module)
    add_noise_to_constants(module)
    _shift_batch_norms(module)
    settle_batch_norms(module, forward)


@torch.no_grad()
def add_noise_to_constants(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.is_floating_point() and parameter.numel() and _is_constant(parameter):
            parameter.add_(torch.randn_like(parameter), alpha=NOISE)


@torch.no_grad()
def amplify(module: nn.Module, factor_of_suffix: Mapping[str, float]) -> None:
    for name, parameter in module.named_parameters():
        for suffix, factor in factor_of_suffix.items():
            if name.endswith(suffix):
                parameter.mul_(factor)


def _is_constant(tensor: torch.Tensor) -> bool:
    lowest, highest = torch.aminmax(tensor)
    return bool(lowest == highest)


@torch.no_grad()
def _limit_gains(module: nn.Module) -> None:
    """Scale down linear layers that amplify their input: depth would make the model chaotic."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear) and layer.weight.numel():
            gain = torch.linalg.vector_norm(layer.weight) / layer.weight.shape[0] ** 0.5
            layer.weight.div_(gain.clamp(min=1.0))


@torch.no_grad()
def set_unit_gains(module: nn.Module) -> None:
    """torch's own initialisation damps each layer, which leaves gates shut and attention flat."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
            layer.weight.normal_(std=layer.weight[0].numel() ** -0.5)


@torch.no_grad()
def settle_batch_norms(module: nn.Module, forward: Callable[[], object]) -> None:
    """Give fresh batch norms the statistics of their input, a little off.

    With a mean of 0 and a variance of 1 they would do nothing in inference, and the activations
    of a deep network would vanish or overflow. `forward` runs the module once.
    """
    fresh = [layer for layer in module.modules() if _is_fresh_batch_norm(layer)]
    if not fresh:
        return
    with contextlib.ExitStack() as stack:
        for layer in fresh:
            stack.enter_context(layer.register_forward_pre_hook(_adopt_statistics))
        module.eval()
        forward()


@torch.no_grad()
def _shift_batch_norms(module: nn.Module) -> None:
    for layer in filter(_is_fresh_batch_norm, module.modules()):
        if isinstance(layer.bias, nn.Parameter):
            layer.bias.add_(BATCH_NORM_SHIFT)


def _is_fresh_batch_norm(layer: nn.Module) -> bool:
    variance = getattr(layer, "running_var", None)
    return isinstance(variance, torch.Tensor) and bool((variance == 1).all())


def _adopt_statistics(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), dim=1, correction=0)
    # A channel that happens to be flat in this batch would blow up the next one.
    variance += NOISE * (variance + mean.square()).mean()
    layer.running_mean.copy_(mean + NOISE * variance.sqrt() * torch.randn_like(mean))
    layer.running_var.copy_(variance * (NOISE * torch.randn_like(variance)).exp())
