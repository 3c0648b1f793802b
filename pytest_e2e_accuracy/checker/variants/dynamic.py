"""One compilation with dynamic shapes, and a third call with another batch size and length."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun, Compiler, Graph
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.model.tensors import map_tensors, named_tensors
from pytest_e2e_accuracy.checker.procedure import NoEffectError, NotApplicableError, Procedure
from pytest_e2e_accuracy.suites.workload import Footprint, Inputs, Workload, other_length
from pytest_e2e_accuracy.torch_compat import configs


class Dynamic(Procedure):
    _from_suite: list[Inputs]
    _change: str

    def footprint(self, plain: Footprint) -> Footprint:
        return replace(plain, activations=plain.activations * 5 // 4)

    def take_from(self, workload: Workload) -> None:
        self._from_suite = [workload.resized_inputs()] if workload.resized_inputs else []

    def rehearse(self, subject: Subject) -> None:
        subject.rehearse()
        shape = _leading_shape(subject.steps[0].inputs)
        if not shape or shape[0] < 2:
            raise NotApplicableError(
                "it needs a batch of two or more: a size of 1 is never dynamic"
            )
        for inputs in chain(self._from_suite, _other_shapes(subject.steps[-1].inputs)):
            if subject.try_step(inputs):
                self._change = f"shape {_leading_shape(inputs)} after {shape}"
                return
        raise NotApplicableError("in eager mode, the model takes no other batch size")

    def run(self, compiler: Compiler, subject: Subject) -> CompiledRun:
        with configs.unrelated_sizes():
            return compiler.run(subject)

    def compile(self, module: nn.Module, backend: Backend) -> Callable[..., Any]:
        return torch.compile(module, backend=backend, dynamic=True)

    def effect(self, compiled: CompiledRun) -> str:
        *before, resized = compiled.graphs_by_call
        known = set().union(*before)
        reused = [graph for graph in resized & known if graph.is_dynamic]
        anew = resized - known
        if _operators(reused) <= _operators(anew):
            raise NoEffectError(
                f"most of the model was compiled again for {self._change}; "
                "TORCH_LOGS=recompiles says why"
            )
        return f"Graphs reused for {self._change}: {len(reused)}. Compiled again: {len(anew)}."


def _operators(graphs: Iterable[Graph]) -> int:
    return sum(graph.operators.total() for graph in graphs)


def _leading_shape(inputs: Inputs) -> tuple[int, ...]:
    return next((tuple(tensor.shape) for _, tensor in named_tensors(inputs) if tensor.ndim), ())


def _other_shapes(inputs: Inputs) -> Iterator[Inputs]:
    """Best first. Nothing says which axis is a length, so eager is left to refuse wrong guesses."""
    batch, *rest = _leading_shape(inputs)
    for length in dict.fromkeys((*rest[-1:], *rest[:1], None)):
        yield map_tensors(partial(_resized, batch=batch, length=length), inputs)


def _resized(tensor: Tensor, batch: int, length: int | None) -> Tensor:
    """With one more sample, and without the start of each, since padding is at the end."""
    is_batched = tensor.ndim > 0 and len(tensor) == batch
    if is_batched:
        tensor = torch.cat([tensor[-1:], tensor])
    for axis in range(is_batched, tensor.ndim):
        if tensor.shape[axis] == length:
            kept = other_length(length)
            tensor = tensor.narrow(axis, length - kept, kept).contiguous()
    return tensor
