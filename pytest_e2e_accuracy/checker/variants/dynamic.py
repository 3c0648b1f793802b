"""One compilation with dynamic shapes, and a further call with another batch size and length."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun, Graph
from pytest_e2e_accuracy.checker.model.first_run import with_call_if_accepted
from pytest_e2e_accuracy.checker.model.tensors import map_tensors, named_tensors
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan
from pytest_e2e_accuracy.suites.workload import Inputs, other_length
from pytest_e2e_accuracy.torch_compat import configs


def dynamic(plan: Plan) -> Plan:
    shape = _leading_shape(plan.calls[0].inputs)
    if not shape or shape[0] < 2:
        raise NotApplicableError("it needs a batch of two or more: a size of 1 is never dynamic")
    for inputs in chain(filter(None, [plan.resized_inputs]), _other_shapes(plan.calls[-1].inputs)):
        if longer := with_call_if_accepted(plan, inputs):
            given = {k: v for k, v in plan.compilation.arguments.items() if v is not None}
            longer = longer.compiled(arguments={"dynamic": True, **given})
            change = f"shape {_leading_shape(inputs)} after {shape}"
            effect = partial(_effect, len(plan.calls), change)
            return longer.with_settings(configs.UNRELATED_SIZES).with_effect("dynamic", effect)
    raise NotApplicableError("in eager mode, the model takes no other batch size")


def _effect(call: int, change: str, compiled: CompiledRun) -> str:
    resized, known = compiled.graphs_by_call[call], set().union(*compiled.graphs_by_call[:call])
    reused, anew = [graph for graph in resized & known if graph.is_dynamic], resized - known
    if _operators(reused) <= _operators(anew):
        why = "TORCH_LOGS=recompiles says why"
        raise NoEffectError(f"most of the model was compiled again for {change}; {why}")
    return f"Graphs reused for {change}: {len(reused)}. Compiled again: {len(anew)}."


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
    if tensor.layout != torch.strided or not tensor.ndim:
        return tensor
    is_batched, order = len(tensor) == batch, tensor.dim_order()
    if is_batched:
        tensor = torch.cat([tensor[-1:], tensor])
    for axis in range(is_batched, tensor.ndim):
        if tensor.shape[axis] == length:
            kept = other_length(length)
            tensor = tensor.narrow(axis, length - kept, kept)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
