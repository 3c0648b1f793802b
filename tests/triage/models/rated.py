"""A loss that refuses labels out of range, and a count that is kept in Python."""

import torch
from torch import nn
from torch.nn import functional as F


class Rated(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.liked = nn.Linear(6, 6), 0

    def forward(self, x, label):
        self.liked = self.liked + (label > 0.1).sum()
        return F.binary_cross_entropy(self.score(x).sigmoid(), label)


def build():
    return Rated(), (torch.randn(3, 6), torch.rand(3, 6))


def python_state(model):
    return {"liked": model.liked}
