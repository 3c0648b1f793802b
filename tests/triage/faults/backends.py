"""Backends that get SiLU wrong, each in its own way."""

import os
from pathlib import Path

from torch.nn import functional as F

COUNTER = "TRIAGE_TEST_COUNTER"


def _silus(graph):
    return [node for node in graph.graph.nodes if node.target is F.silu]


def swaps(graph, example_inputs):
    for node in _silus(graph):
        node.target = F.relu
    graph.recompile()
    return graph.forward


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
