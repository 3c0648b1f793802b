import torch


class Difference(torch.nn.Module):
    def forward(self, later, earlier):
        return later - earlier


def build():
    series = torch.randn(9, 6)
    return Difference(), (series[1:], series[:-1])
