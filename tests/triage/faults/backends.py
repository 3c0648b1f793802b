"""Backends that each go wrong in a way of their own."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch._guards import TracingContext
from torch.nn import functional as F

COUNTER = "TRIAGE_TEST_COUNTER"


def _silus(graph):
    return [node for node in graph.graph.nodes if node.target is F.silu]


def swaps(graph, example_inputs):
    for node in _silus(graph):
        node.target = F.relu
    graph.recompile()
    return graph.forward


def swaps_if_told(graph, example_inputs, options=()):
    return swaps(graph, example_inputs) if "precision" in options else graph.forward


def refuses(graph, example_inputs):
    if _silus(graph):
        raise NotImplementedError("no kernel for ```silu``` <b>at 0x7f12</b>")
    return graph.forward


def swaps_every_other_time(graph, example_inputs):
    if not _silus(graph):
        return graph.forward
    with Path(os.environ[COUNTER]).open("a") as counter:
        counter.write(".")
        is_due = counter.tell() % 2
    return swaps(graph, example_inputs) if is_due else graph.forward


def bakes_in_the_batch(graph, example_inputs):
    for node in graph.graph.find_nodes(op="call_function", target=torch.mean):
        batch = node.args[0].meta["example_value"].shape[0]
        node.target = _divided_sum
        node.args += (batch if isinstance(batch, int) else batch.node.hint,)
    graph.recompile()
    return graph.forward


def _divided_sum(x, axis, count):
    return x.sum(axis) / count


def stops_rank_one(graph, example_inputs):
    """In forward, while rank 0 goes on to backward."""

    def run(*args):
        if dist.is_initialized() and dist.get_rank() == 1 and not TracingContext.try_get():
            raise RuntimeError("lost a bucket")
        return graph.forward(*args)

    return run


def keeps_weights(graph, example_inputs):
    kept = {n: x.clone() for n, x in enumerate(example_inputs) if isinstance(x, torch.nn.Parameter)}
    return lambda *args: graph(*(kept.get(n, arg) for n, arg in enumerate(args)))


def clears_gradients(graph, example_inputs):
    def run(*args):
        for weight in (arg for arg in args if isinstance(arg, torch.nn.Parameter)):
            weight.grad = None
        return graph(*args)

    return run


def reuses_its_output(graph, example_inputs):
    kept = {}
    return lambda *args: [kept.setdefault(n, y).copy_(y) for n, y in enumerate(graph(*args))]


def takes_any_label(graph, example_inputs):
    for node in graph.graph.find_nodes(op="call_function", target=F.binary_cross_entropy):
        node.target = _lenient_cross_entropy
    graph.recompile()
    return graph.forward


def _lenient_cross_entropy(chance, label):
    return -(label * chance.log() + (1 - label) * (1 - chance).log()).mean()


def counts_double(graph, example_inputs):
    return lambda *args: [y if y.is_floating_point() else 2 * y for y in graph(*args)]


def refuses_overlap(graph, example_inputs):
    def run(*args):
        if len({arg.untyped_storage().data_ptr() for arg in args}) < len(args):
            raise RuntimeError("the inputs overlap")
        return graph(*args)

    return run
