"""A small model with layers and dropout, and a backend that plants faults in AOT's graphs."""

import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from tests.checker.support import check


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.linear, self.dropout = nn.Linear(24, 24), nn.Dropout(rate)

    def forward(self, x):
        return x + self.dropout(self.linear(x).tanh())


class Stack(nn.Module):
    def __init__(self, rate=0.25, depth=2):
        super().__init__()
        self.layers = nn.ModuleList(Block(rate) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def sequences():
    return torch.randn(2, 21, 24)


def planting(forward=None, backward=None):
    """`aot_eager`, with a function that may change each node of a forward or backward graph."""

    def compiler(change):
        def compile_graph(graph, example_inputs):
            for node in list(graph.graph.nodes) if change else ():
                change(node)
            graph.recompile()
            return make_boxed_func(graph.forward)

        return compile_graph

    return aot_autograd(
        fw_compiler=compiler(forward),
        bw_compiler=compiler(backward),
        partition_fn=min_cut_rematerialization_partition,
    )


def replacing(operator, wrong):
    def change(node):
        if node.target is operator:
            node.target = wrong

    return change


def only_fails_under(variant, module, *inputs, **settings):
    """The failing attempt, once the plain case has been seen to pass."""
    plain = check(module, *inputs, **settings)
    assert plain.status == "pass", plain.message
    attempt = check(module, *inputs, variant=variant, **settings)
    assert attempt.status == "fail_accuracy", attempt.message
    return attempt
