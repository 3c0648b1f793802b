"""Many layers, with one SiLU deep inside."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.dense, self.activation = nn.Linear(6, 6), activation

    def forward(self, x):
        return x + self.activation(self.dense(x))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block(nn.SiLU() if n == 9 else nn.Tanh()) for n in range(12))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def build():
    return Stack(), (torch.randn(3, 6),)
