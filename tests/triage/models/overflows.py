"""Fails in eager mode."""

import torch
from torch import nn


class Masker(nn.Module):
    def forward(self, x):
        return x.half().masked_fill(x > 0, -1e30)


def build():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(Masker())), (torch.randn(2, 4),)
