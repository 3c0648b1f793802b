"""Linear layers split over real ranks, and how the split is chosen."""

import os

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaModel

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile.compilation import Compilation
from pytest_e2e_accuracy.checker.model.first_run import fitted_to_eager
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.variants.shard_layout import find_layout
from pytest_e2e_accuracy.suites.workload import Workload
from tests.checker.support import Model, check
from tests.plugin.project import Project
from tests.variants.support import sequences

_MODEL = """\
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(12, 20), nn.Linear(20, 12), nn.Linear(12, 7)

    def forward(self, x):
        hidden = self.up(x).tanh()
        x = x + nn.functional.dropout(self.down(hidden), 0.25, self.training)
        return {"logits": self.head(x), "cache": hidden}


def build():
    return Model(), (torch.randn(4, 12),)
"""
_SWAPPING = """\
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

collectives = torch.ops._c10d_functional


def swapped(*args):
    return collectives.wait_tensor(collectives.all_gather_into_tensor(*args)).roll(len(args[0]), 0)


def swap_shards(graph, example_inputs):
    for node in graph.graph.nodes:
        if node.target is collectives.all_gather_into_tensor.default:
            node.target = swapped
    graph.recompile()
    return make_boxed_func(graph.forward)


backend = aot_autograd(fw_compiler=swap_shards)
"""


def on_ranks(folder, category, backend):
    project = Project(folder)
    project.write("models/net.py", _MODEL)
    project.write("swapping.py", _SWAPPING)
    options = ("--e2e-suite=models", f"--e2e-backend={backend}", "--e2e-json=out.json", "-n0")
    project.run(
        *options, f"models_float32_{category}::net", env={"PYTHONPATH": search_path(folder)}
    )
    return project.cases()["net"]["attempts"][0]


def search_path(folder):
    return os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))


@pytest.mark.parametrize(
    ("category", "backend", "ranks"),
    [
        pytest.param("inference_tensor_parallel", "inductor", 2, marks=pytest.mark.thorough),
        ("training_fsdp+tensor_parallel", "aot_eager", 4),
    ],
)
def test_every_rank_has_the_unsplit_models_results(tmp_path, category, backend, ranks):
    attempt = on_ranks(tmp_path, category, backend)
    assert attempt["status"] == "pass", attempt["message"]
    assert attempt["notes"][0].startswith(f"{ranks} ranks took 3 steps")
    proof = "Split layers that ran compiled: 3 of 3. Groups with split activations: 1."
    assert attempt["notes"][-1] == proof
    names = ["logits", "cache"]
    if category.startswith("training"):
        names += ["input.0.grad", "up.weight.grad", "down.bias.grad"]
        assert attempt["dropout"] == "live"
    keys = {key["key"] for key in attempt["keys"] if key["verdict"] == "pass"}
    assert {f"rank{rank}:{name}" for rank in range(ranks) for name in names} <= keys


def test_swapped_shards_fail(tmp_path):
    attempt = on_ranks(tmp_path, "inference_tensor_parallel", "swapping:backend")
    assert set(attempt["failing_keys"]) == {"rank0:logits", "rank1:logits"}, attempt["message"]


def layout_of(model, inputs, mode="training", ranks=2):
    case = Case("s", "m", mode=mode, device="cpu")
    plan = Plan.of(Workload(model, inputs), case, Compilation(), torch.device("cpu"))
    return find_layout(fitted_to_eager(plan), ranks)


@pytest.mark.parametrize(("ranks", "rows"), [(2, ["o_proj", "down_proj"]), (4, ["down_proj"])])
def test_attention_is_split_by_heads_where_each_rank_gets_whole_ones(ranks, rows):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "vocab_size": 50}
    model = LlamaModel(LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes))
    layout = layout_of(model, (torch.randint(50, (2, 9)),), "inference", ranks)
    assert [group.row.rpartition(".")[2] for group in layout.groups] == rows
    assert len(layout.paths) == 7
    split = {key.rpartition(".")[2]: axis for key, axis in layout.split_outputs.items()}
    assert split == ({"keys": 1, "values": 1} if ranks == 2 else {})


@pytest.mark.parametrize(
    ("between", "is_grouped"),
    [
        (lambda model, x: x.tanh(), True),
        (lambda model, x: x.softmax(-1), False),
        (lambda model, x: x.flip(-1), False),
        (lambda model, x: x.view(2, 21, 24), False),
        (lambda model, x: nn.functional.dropout(x, 0.01), False),
        (lambda model, x: x * model.gain, False),
    ],
    ids=["pointwise", "softmax", "reordered", "counted", "dropout", "weight"],
)
def test_activations_stay_split_only_where_a_share_is_enough(between, is_grouped):
    members = {"last": nn.Linear(24, 24), "gain": nn.Parameter(torch.tensor(2.0))}
    model = Model(lambda model, x: model.last(between(model, model.linear(x))), **members)
    layout = layout_of(model, (sequences(),))
    assert (len(layout.groups), sorted(layout.paths)) == (is_grouped, ["last", "linear"])


def test_a_weight_that_other_code_reads_stays_whole():
    model = Model(lambda model, x: model.last(model.linear(x) @ model.linear.weight))
    model.last = nn.Linear(24, 24)
    assert layout_of(model, (sequences(),)).paths == ["last"]


def test_a_model_without_linear_layers_is_skipped():
    attempt = check(nn.LayerNorm(24), sequences(), variant="tensor_parallel")
    assert attempt.status == "skipped"
    assert "calls no nn.Linear" in attempt.message
