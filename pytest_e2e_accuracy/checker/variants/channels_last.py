"""Images, videos and convolution weights with their channels innermost, in all three runs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.model.copying import copy_module
from pytest_e2e_accuracy.checker.model.tensors import map_tensors, named_tensors
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan

_FORMAT_OF_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(plan: Plan) -> Plan:
    weights = {id(weight): _converted(weight.data) for weight in plan.module.parameters()}
    plan = replace(plan, module=copy_module(plan.module, CPU, plan.precision.cast, weights))
    plan = plan.with_inputs(partial(map_tensors, _converted))
    inputs = (tensor for _, tensor in named_tensors(plan.calls[0].inputs))
    if not any(map(_differs_from_default, (*weights.values(), *inputs))):
        raise NotApplicableError("no input or weight is an image or a convolution's")
    try:
        plan.instance().run(replace(plan.calls[0], input_gradients=False))
    except RuntimeError as error:
        if "view size is not compatible" not in str(error):
            raise
        raise NotApplicableError("the model takes a view that needs the usual layout") from error
    return plan.with_effect("channels_last", _effect)


def _effect(compiled: CompiledRun) -> str:
    if not compiled.plan.compilation.uses_dynamo:
        return "Images and convolutions' weights were channels-last."
    layouts = (layout for graph in compiled.graphs for layout in graph.inputs)
    inputs = (torch.empty_strided(*layout, device="meta") for layout in layouts)
    if not (count := sum(map(_differs_from_default, inputs))):
        raise NoEffectError("no compiled graph was given a channels-last tensor")
    return f"Channels-last tensors given to compiled graphs: {count}."


def _converted(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.ndim not in _FORMAT_OF_RANK:
        return tensor
    return tensor.contiguous(memory_format=_FORMAT_OF_RANK[tensor.ndim])


def _differs_from_default(tensor: Tensor) -> bool:
    """With one channel, or one pixel, the two layouts are the same."""
    if tensor.layout != torch.strided or tensor.ndim not in _FORMAT_OF_RANK:
        return False
    is_last = tensor.is_contiguous(memory_format=_FORMAT_OF_RANK[tensor.ndim])
    return is_last and not tensor.is_contiguous()
