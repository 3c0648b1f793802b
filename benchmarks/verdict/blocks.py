"""One block each of the newer image models, as a suite: narrow, but with sums of full length.

They have torch's own initial weights, with which many a mean or gradient cancels.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytest_e2e_accuracy import Workload
from pytest_e2e_accuracy.case import Case

WIDTH, SIDE = 16, 32
_PLANE = (2, 3)
_convolution = partial(nn.Conv2d, WIDTH, WIDTH, padding="same")
_norm = partial(nn.BatchNorm2d, WIDTH)


class Formula(nn.Module):
    """A function of the input, and of some modules and weights."""

    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module | Tensor) -> None:
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        self.weights = nn.ParameterList(part for part in parts if isinstance(part, Tensor))

    def forward(self, x: Tensor) -> Tensor:
        # torch 2.11's Dynamo cannot unpack the list itself.
        return self.function(x, *self.layers, *self.weights.parameters())


def _by_channel(value: float) -> Tensor:
    return torch.randn(WIDTH, 1, 1) * value


def _response_norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    sizes = x.norm(dim=_PLANE, keepdim=True)
    return x + torch.addcmul(bias, gain, x * sizes / (sizes.mean(1, keepdim=True) + 1e-6))


def _standardised(x: Tensor, weight: Tensor) -> Tensor:
    rows = functional.batch_norm(weight.view(1, WIDTH, -1), None, None, training=True)
    return functional.conv2d(functional.gelu(x), rows.view_as(weight) / 12, padding=1)


def _channel_attention(x: Tensor, temperature: Tensor) -> Tensor:
    rows = functional.normalize(x.flatten(2), dim=-1)
    return x + ((rows @ rows.mT * temperature).softmax(-1) @ x.flatten(2)).view_as(x)


def _split_attention(x: Tensor, layer: nn.Module) -> Tensor:
    shares = layer(x.mean(_PLANE, keepdim=True)).unflatten(1, (2, -1)).softmax(1)
    return (x.unflatten(1, (2, -1)) * shares).sum(1).repeat(1, 2, 1, 1)


BLOCKS: dict[str, Callable[[], nn.Module]] = {
    "positions": lambda: Formula(
        lambda x, norm, table: norm(x) + table, _norm(), torch.randn(WIDTH, SIDE, SIDE) / 50
    ),
    "excitation": lambda: Formula(
        lambda x, layer: x + x * layer(x.mean(_PLANE, keepdim=True)).sigmoid(), _convolution(1)
    ),
    "context": lambda: Formula(
        lambda x, layer: x + layer(x.mean(_PLANE, keepdim=True)), _convolution(1)
    ),
    "layer_scale": lambda: Formula(
        lambda x, norm, layer, scale: x + scale * layer(norm(x)),
        *(_norm(), _convolution(3), _by_channel(1e-4)),
    ),
    "pool_mixer": lambda: Formula(
        lambda x, norm: x + functional.avg_pool2d(y := norm(x), 3, 1, 1) - y, nn.GroupNorm(1, WIDTH)
    ),
    "branches": lambda: Formula(
        lambda x, *branches: sum(branch(x) for branch in branches).relu(),
        *(_norm(), *(nn.Sequential(_convolution(size), _norm()) for size in (1, 3))),
    ),
    "activation_first": lambda: nn.Sequential(nn.GELU(), _norm(), _convolution(3, groups=WIDTH)),
    "channel_norm": lambda: Formula(
        lambda x, norm: norm(x.movedim(1, -1)).movedim(-1, 1), nn.LayerNorm(WIDTH)
    ),
    "instance_norm": lambda: nn.Sequential(nn.InstanceNorm2d(WIDTH, affine=True), nn.PReLU(WIDTH)),
    "affine": lambda: Formula(
        lambda x, gain, bias: x + torch.addcmul(bias, gain, x), _by_channel(0.1), _by_channel(0.01)
    ),
    "upsampling": lambda: nn.Sequential(
        nn.Upsample(scale_factor=2, mode="bilinear"), nn.GroupNorm(4, WIDTH), nn.SiLU()
    ),
    "response_norm": lambda: Formula(_response_norm, _by_channel(0.1), _by_channel(0.01)),
    "standardised": lambda: Formula(_standardised, torch.randn(WIDTH, WIDTH, 3, 3)),
    "channel_attention": lambda: Formula(_channel_attention, torch.ones(1)),
    "split_attention": lambda: Formula(_split_attention, _convolution(1)),
}


def build(case: Case) -> Workload:
    network = nn.Sequential(nn.Conv2d(8, WIDTH, 2, 2), BLOCKS[case.model](), _norm())
    return Workload(network, (torch.randn(8, 8, 2 * SIDE, 2 * SIDE),))
