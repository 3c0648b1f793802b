"""Inputs at the boundaries, each with one tensor changed. Eager is left to refuse some."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.model.tensors import map_tensors, named_tensors
from pytest_e2e_accuracy.checker.model.traits import storage_address
from pytest_e2e_accuracy.suites.workload import Inputs

_MOST_TENSORS = 4
Edges = Iterator[tuple[str, Tensor]]


def valid_edges(inputs: Inputs, vocabularies: Mapping[str, int]) -> Iterator[tuple[str, Inputs]]:
    """`vocabularies` has the size of the table that each input of ids is looked up in."""
    for key, tensor in floats_of(inputs).items():
        yield from _each(inputs, key, tensor, _of_floats(tensor))
    for key, tensor in _plain(inputs).items():
        if key in vocabularies:
            yield from _each(inputs, key, tensor, _of_ids(tensor, vocabularies[key]))
        elif key.endswith("attention_mask") and tensor.ndim == 2:
            yield from _each(inputs, key, tensor, _of_a_mask(tensor))
    if any(tensor.numel() > 1 for tensor in _plain(inputs).values()):
        yield "every input in another memory layout", map_tensors(_laid_out_anew, inputs)


def out_of_range(inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    """Floats alone, such as probabilities."""
    for key, tensor in floats_of(inputs).items():
        yield from _each(inputs, key, tensor, iter([("plus 1", tensor + 1), ("negated", -tensor)]))


def floats_of(inputs: Inputs) -> dict[str, Tensor]:
    floats = [(key, t) for key, t in _plain(inputs).items() if t.is_floating_point()]
    return dict(floats[:_MOST_TENSORS])


def _plain(inputs: Inputs) -> dict[str, Tensor]:
    return {
        key: tensor for key, tensor in named_tensors(inputs, "input") if storage_address(tensor)
    }


def _each(inputs: Inputs, key: str, old: Tensor, edges: Edges) -> Iterator[tuple[str, Inputs]]:
    for name, values in edges:
        # The same strides, or the model would be compiled anew.
        new = torch.empty_like(old).copy_(values)
        vars(new).update(vars(old))
        yield f"{key} {name}", copy.deepcopy(inputs, {id(old): new})


def _of_floats(tensor: Tensor) -> Edges:
    limits, place = torch.finfo(tensor.dtype), torch.arange(tensor.numel()).view(tensor.shape)
    yield "with zeros of both signs", tensor.where(place % 3 == 0, (place % 2 - 0.5) * 0.0)
    yield "with ties", (2 * tensor).round() / 2
    yield "in round numbers", tensor.double().round(decimals=1)
    # Their squares leave the range, but they themselves are well within it.
    yield "tiny", tensor.double() * limits.tiny**0.62
    yield "huge", tensor.double() * limits.max**0.55
    for sign, name in ((-1, "minus"), (1, "plus")):
        yield f"with {name} infinity", tensor.where(place % 7 != 1, sign * torch.inf)


def _of_ids(tensor: Tensor, vocabulary: int) -> Edges:
    place = torch.arange(tensor.numel()).view(tensor.shape)
    yield "with one id repeated", tensor.flatten()[0].expand_as(tensor)
    yield (
        "with the first and the last id",
        tensor.where(place % 3 == 0, place % 2 * (vocabulary - 1)),
    )


def _of_a_mask(tensor: Tensor) -> Edges:
    padded = tensor.clone()
    padded[-1] = 0
    padded[-1, 0] = 1
    yield "with a row that is nearly all padding", padded


def _laid_out_anew(tensor: Tensor) -> Tensor:
    if not storage_address(tensor) or not tensor.ndim:
        return tensor
    if sum(size > 1 for size in tensor.shape) < 2:
        return tensor.repeat_interleave(2, -1)[..., ::2]
    order = tensor.dim_order()[::-1]
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
