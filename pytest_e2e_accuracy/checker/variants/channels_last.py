"""Images, videos and convolution weights with their channels innermost, in all three runs."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.model.tensors import map_tensors, named_tensors
from pytest_e2e_accuracy.checker.procedure import NoEffectError, NotApplicableError, Procedure

_FORMAT_OF_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}


class ChannelsLast(Procedure):
    def rehearse(self, subject: Subject) -> None:
        parameters = list(subject.module.parameters())
        for parameter in parameters:
            parameter.data = _converted(parameter.data)
        for step in subject.steps:
            step.inputs = map_tensors(_converted, step.inputs)
        inputs = (tensor for _, tensor in named_tensors(subject.steps[0].inputs))
        if not any(map(_differs_from_default, (*parameters, *inputs))):
            raise NotApplicableError("no input or weight is an image or a convolution's")
        try:
            subject.rehearse()
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            raise NotApplicableError(
                "the model takes a view that needs the usual layout"
            ) from error

    def effect(self, compiled: CompiledRun) -> str:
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
