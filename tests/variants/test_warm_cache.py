"""Through pytest, with real Inductor and a real second process."""

import pytest

from tests.plugin.project import Project

MODEL = """
import torch

class Scaled(torch.nn.Linear):
    def forward(self, x, factor):
        return super().forward(x).tanh() * factor

def build():
    return Scaled(7, 5), (torch.randn(3, 7), 0.5)
"""
SPOILS_WHAT_IT_LOADS = """
from torch._inductor.codecache import FxGraphCache

load = FxGraphCache.load_with_key

def spoilt(*args, **kwargs):
    graph, info = load(*args, **kwargs)
    if graph is not None:
        run = graph.current_callable
        graph.current_callable = lambda inputs: [2 * out for out in run(inputs)]
    return graph, info

FxGraphCache.load_with_key = spoilt
"""


def attempt(tmp_path, *options):
    project = Project(tmp_path)
    project.write("scaled.py", MODEL)
    project.write("spoiling.py", SPOILS_WHAT_IT_LOADS)
    chosen = "--e2e-suite=scaled.py", "--e2e-mode=inference", "--e2e-variant=warm_cache"
    project.run(*chosen, "--e2e-json=out.json", *options, env={"PYTHONPATH": str(tmp_path)})
    return project.cases()["scaled"]["attempts"][0]


def test_floats_vary_and_a_second_process_loads_the_graphs(tmp_path):
    found = attempt(tmp_path)
    assert found["status"] == "pass", found["message"]
    assert found["notes"][0] == "Further calls with other Python floats: 3."
    assert found["compilation"]["cache_hits"] >= 1
    assert [key["key"] for key in found["keys"]] == ["output"]


def test_what_the_cache_gives_is_judged(tmp_path):
    assert attempt(tmp_path, "--e2e-import=spoiling")["failing_keys"] == ["output"]


@pytest.mark.thorough
def test_it_does_not_pass_with_the_caches_off(tmp_path):
    found = attempt(tmp_path, "--e2e-option=fx_graph_cache=False")
    assert found["message"].startswith("warm_cache had no effect")
