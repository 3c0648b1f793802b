"""Makes a freshly initialised model one in which a fault shows."""

from __future__ import annotations

import torch
from torch import nn

NOISE = 0.1
"""Zero biases and unit scales would hide a kernel that drops them."""


@torch.no_grad()
def add_noise_to_constants(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.is_floating_point() and parameter.numel() and _is_constant(parameter):
            parameter.add_(torch.randn_like(parameter), alpha=NOISE)


def _is_constant(tensor: torch.Tensor) -> bool:
    lowest, highest = torch.aminmax(tensor)
    return bool(lowest == highest)


@torch.no_grad()
def limit_gains(module: nn.Module) -> None:
    """Scale down linear layers that amplify their input: depth would make the model chaotic."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear) and layer.weight.numel():
            gain = torch.linalg.vector_norm(layer.weight) / layer.weight.shape[0] ** 0.5
            layer.weight.div_(gain.clamp(min=1.0))
