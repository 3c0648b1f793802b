"""Real ranks, through pytest. One run serves all the tests, with a fault in each odd model."""

import multiprocessing
import random

import psutil
import pytest

from tests.checker.support import check
from tests.plugin.project import Project, is_alive
from tests.variants.support import Stack, sequences

_MODEL = """\
import os
import signal
import subprocess

import torch
import torch.distributed as dist
from torch import nn


class Layer(nn.Linear):
    def forward(self, x):
        x = super().forward(x).tanh()
        return nn.functional.dropout({result}, 0.25)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer(12, 12) for _ in range(2))
        self.norm, self.unused = nn.BatchNorm1d(12), nn.Linear(2, 2)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


def build():
    rank = dist.get_rank() if dist.is_initialized() else None
    {fault}
    return Model(), (torch.randn(8, 12),)
"""
_MODELS = {
    "good": ("x", ""),
    # The same values, and twice the gradient, but only on one rank and only when compiled.
    "wrong_on_one_rank": (
        "2 * x - x.detach() if WRONG and torch.compiler.is_compiling() else x",
        "globals()['WRONG'] = rank == 1",
    ),
    "dies": (
        "x",
        "if rank is not None: print(os.getpid(), subprocess.Popen(['sleep', '600']).pid, "
        "file=open('pids', 'a'), flush=True); dist.barrier()\n"
        "    if rank == 1: os.kill(os.getpid(), signal.SIGKILL)",
    ),
    "raises": ("x", "if rank == 1: raise ValueError('no such shard')"),
}
# Token ids, a mean loss and no dropout: nothing but our care makes the ranks' gradients differ.
_UNREDUCED = """\
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Model(nn.Sequential):
    def forward(self, tokens):
        return super().forward(tokens).square().mean()


def keep_local(state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def build():
    def __init__(self, *args, init=DDP.__init__, **kwargs):
        init(self, *args, **kwargs)
        self.register_comm_hook(None, keep_local)

    DDP.__init__ = functools.wraps(DDP.__init__)(__init__)
    model = Model(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    return model, (torch.randint(9, (2, 5)),)
"""
_IDS = {
    "ddp": [*_MODELS, "unreduced"],
    "ddp_static_graph": ["good"],
    "fsdp": ["good", "wrong_on_one_rank"],
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("distributed"))
    for name, (result, fault) in _MODELS.items():
        project.write(f"models/{name}.py", _MODEL.format(result=result, fault=fault))
    project.write("models/unreduced.py", f"import functools\n{_UNREDUCED}")
    ids = [f"models_float32_training_{v}::{m}" for v, models in _IDS.items() for m in models]
    options = ("--e2e-suite=models", "--e2e-backend=aot_eager", "--e2e-json=out.json", "-n0")
    assert project.run(*options, *ids).ret == 1
    return project


def attempt_of(project, variant, model):
    cases = project.json()["cases"]
    return next(c for c in cases if (c["variant"], c["model"]) == (variant, model))["attempts"][0]


@pytest.mark.parametrize(
    ("variant", "proof"),
    [
        ("ddp", "Graphs, once split at the buckets: "),
        ("ddp_static_graph", "DDP took the graph for static."),
        ("fsdp", "Sharded blocks that ran compiled: 2 of 2."),
    ],
)
def test_every_rank_is_judged_with_live_dropout(project, variant, proof):
    attempt = attempt_of(project, variant, "good")
    assert (attempt["status"], attempt["dropout"]) == ("pass", "live"), attempt["message"]
    assert attempt["notes"][0].startswith("2 ranks took 3 steps over ")
    assert proof in attempt["notes"][-1]
    keys = {key["key"] for key in attempt["keys"] if key["verdict"] == "pass"}
    for name in ("output", "input.0.grad", "layers.0.weight.grad", "norm.running_mean"):
        assert {f"rank0:{name}", f"rank1:{name}"} <= keys


@pytest.mark.parametrize("variant", ["ddp", "fsdp"])
def test_one_ranks_wrong_gradient_reaches_every_rank(project, variant):
    failing = set(attempt_of(project, variant, "wrong_on_one_rank")["failing_keys"])
    assert {"rank0:layers.0.weight.grad", "rank1:layers.0.weight.grad"} <= failing
    assert {key for key in failing if "input" in key} == {"rank1:input.0.grad"}


def test_gradients_that_are_never_reduced_fail_from_the_first_step(project):
    keys = attempt_of(project, "ddp", "unreduced")["keys"]
    assert {(key["verdict"], key["call"]) for key in keys if key["kind"] == "gradient"} == {
        ("fail", 1)
    }


def test_a_rank_that_dies_ends_the_case_and_leaves_nothing(project):
    attempt = attempt_of(project, "ddp", "dies")
    assert (attempt["status"], attempt["phase"]) == ("crash", "build")
    assert attempt["message"].startswith("rank 1 died of signal 9")
    pids = [int(pid) for pid in (project.path / "pids").read_text().split()]
    assert len(pids) == 4
    assert not [p for p in psutil.process_iter() if p.pid in pids and is_alive(p)]


def test_the_rank_that_fails_first_is_named(project):
    message = attempt_of(project, "ddp", "raises")["message"]
    assert message == "ValueError: no such shard (rank 1)"


class Skipping(Stack):
    def forward(self, x):
        return random.choice(self.layers)(x)


@pytest.mark.parametrize(
    ("variant", "model", "reason"),
    [
        ("fsdp", Skipping(), "differs between ranks"),
        ("ddp_static_graph", Skipping(), "differs between ranks"),
        ("ddp", Stack(depth=1), "nothing to split"),
        ("ddp", Stack().requires_grad_(False), "no gradients to reduce"),
    ],
)
def test_a_model_that_cannot_be_wrapped_is_skipped_before_a_rank_can_hang(variant, model, reason):
    attempt = check(model, sequences(), variant=variant, mode="training")
    assert attempt.status == "skipped"
    assert reason in attempt.message
    assert not multiprocessing.active_children()


@pytest.mark.thorough
def test_three_ranks_start_afresh_from_a_process_that_cannot_fork():
    attempt = check(Stack(depth=3), sequences(), variant="ddp", mode="training", ranks=3)
    assert attempt.status == "pass", attempt.message
    assert "rank2:layers.0.linear.weight.grad" in [found.key for found in attempt.findings]
    assert not multiprocessing.active_children()
