"""A layer norm whose width fills neither a vector nor a Triton block, among innocent layers."""

from collections import OrderedDict

import torch
from torch import nn


def build():
    layers = OrderedDict(
        embed=nn.Linear(10, 44),
        drop=nn.Dropout(0.1),
        norm=nn.LayerNorm(44),
        head=nn.Linear(44, 5),
    )
    return nn.Sequential(layers), (torch.randn(3, 7, 10),)
