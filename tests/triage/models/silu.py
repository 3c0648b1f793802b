"""The fewest layers that leave a search something to get wrong."""

import torch
from torch import nn


def build():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.SiLU()), (torch.randn(3, 6),)
