"""Small networks with batch norm, as a suite. A model's name is the seed of its layout."""

from __future__ import annotations

import random

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy import Workload
from pytest_e2e_accuracy.case import Case

_ACTIVATIONS = (nn.ReLU, nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.LeakyReLU)


class Block(nn.Module):
    def __init__(self, width: int, choose: random.Random) -> None:
        super().__init__()
        activation = choose.choice(_ACTIVATIONS)
        self.is_residual = choose.random() < 0.3
        self.layers = nn.Sequential()
        for kernel, groups in ((1, 1), (3, choose.choice((1, width, width)))):
            convolution = nn.Conv2d(width, width, kernel, padding="same", groups=groups, bias=False)
            self.layers.extend([convolution, nn.BatchNorm2d(width), activation()])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.is_residual else self.layers(x)


def build(case: Case) -> Workload:
    choose = random.Random(case.model)
    width, side = choose.choice((16, 24, 40)), choose.choice((24, 32, 48))
    network = nn.Sequential(nn.Conv2d(3, width, 3, 2))
    if choose.random() < 0.4:
        network.append(nn.MaxPool2d(3, 2, 1))
    network.extend(Block(width, choose) for _ in range(choose.randint(2, 5)))
    if choose.random() < 0.5:
        network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)])
    return Workload(network, (torch.randn(4, 3, side, side),))
