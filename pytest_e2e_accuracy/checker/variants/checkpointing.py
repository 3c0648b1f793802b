"""Activation checkpointing in the compiled run alone: it must change no result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.plan import NoEffectError, Plan
from pytest_e2e_accuracy.checker.variants.blocks import find_blocks
from pytest_e2e_accuracy.torch_compat import configs, dynamo, operators


def checkpointing(plan: Plan) -> Plan:
    edit = partial(_checkpoint_blocks, find_blocks(plan) or [""])
    plan = plan.compiled(edits=(*plan.compilation.edits, edit))
    plan = plan.with_settings(configs.SIDE_EFFECTS_IN_CHECKPOINTS)
    return plan.with_effect("checkpointing", _effect)


def _effect(compiled: CompiledRun) -> str:
    count = sum(graph.operators[dynamo.CHECKPOINT] for graph in compiled.graphs_by_call[-1])
    if not count:
        raise NoEffectError("Dynamo captured no checkpointed block whole")
    return f"Checkpointed regions in compiled graphs: {count}."


def _checkpoint_blocks(paths: list[str], module: nn.Module) -> None:
    for block in map(module.get_submodule, paths):
        block.forward = _checkpointed(block)


@runs_their_code
def _checkpointed(block: nn.Module) -> Callable[..., Any]:
    forward = block.forward

    def region(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not operators.is_in_backward():
            return forward(*args, **kwargs)
        # A block that Dynamo left to eager would update its running statistics a second time.
        with _scratch_buffers(block):
            return forward(*args, **kwargs)

    def checkpointed_forward(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(region, *args, use_reentrant=False, **kwargs)

    return checkpointed_forward


@contextmanager
def _scratch_buffers(block: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in block.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                stack.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        yield
