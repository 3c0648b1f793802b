"""Activation checkpointing in the compiled run alone: it must change no result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun, Compiler
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.procedure import NoEffectError, Procedure
from pytest_e2e_accuracy.checker.variants.blocks import find_blocks
from pytest_e2e_accuracy.torch_compat import configs, dynamo, operators


class Checkpointing(Procedure):
    _blocks: list[str]

    def rehearse(self, subject: Subject) -> None:
        subject.rehearse()
        self._blocks = find_blocks(subject) or [""]

    def run(self, compiler: Compiler, subject: Subject) -> CompiledRun:
        with configs.side_effects_in_checkpoints():
            return compiler.run(subject)

    def compile(self, module: nn.Module, backend: Backend) -> Callable[..., Any]:
        for path in self._blocks:
            block = module.get_submodule(path)
            block.forward = _checkpointed(block)
        return super().compile(module, backend)

    def effect(self, compiled: CompiledRun) -> str:
        count = sum(graph.operators[dynamo.CHECKPOINT] for graph in compiled.graphs_by_call[-1])
        if not count:
            raise NoEffectError("Dynamo captured no checkpointed block whole")
        return f"Checkpointed regions in compiled graphs: {count}."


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
