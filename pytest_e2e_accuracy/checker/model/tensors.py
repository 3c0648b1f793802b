"""Finds the tensors in nested values."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code

T = TypeVar("T")
_LARGE = 2**18
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OPAQUE = (nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


def named_values(
    value: object, name: str = ""
) -> Iterator[tuple[str, Tensor | bool | int | float]]:
    """Each tensor and number in containers, dataclasses and plain objects, by dotted path."""
    yield from _walk(value, name, ancestors=())


def named_tensors(value: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    return ((path, leaf) for path, leaf in named_values(value, name) if isinstance(leaf, Tensor))


def _walk(
    value: object, name: str, ancestors: tuple[int, ...]
) -> Iterator[tuple[str, Tensor | bool | int | float]]:
    if isinstance(value, Tensor | bool | int | float):
        yield name, value
    elif isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        yield name, torch.from_numpy(numpy.array(value))
    elif id(value) not in ancestors:
        for part, child in _children(value):
            yield from _walk(
                child, f"{name}.{part}" if name else str(part), (*ancestors, id(value))
            )


def _children(value: Any) -> list[tuple[object, object]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, _OPAQUE):
        return []
    if dataclasses.is_dataclass(value):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    # The numbers in an object such as a cache are its settings, not results.
    attributes = getattr(value, "__dict__", {})
    return [(k, v) for k, v in attributes.items() if not isinstance(v, bool | int | float)]


def distinct_tensors(value: object) -> list[Tensor]:
    return list({id(tensor): tensor for _, tensor in named_tensors(value)}.values())


@runs_their_code
def map_tensors(function: Callable[[Tensor], Tensor], value: T) -> T:
    """A deep copy of `value` with `function` applied once to each distinct tensor."""
    return copy.deepcopy(value, {id(t): function(t) for t in distinct_tensors(value)})


def is_large(weight: Tensor) -> bool:
    """Worth sharing between runs, and plain enough for that."""
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return False
    is_dense = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    return is_dense and weight.is_floating_point() and weight.numel() >= _LARGE


def fingerprints(tensors: Mapping[T, Tensor]) -> dict[T, int]:
    """The sum of each tensor's bits: tells a change without a second copy."""
    sums = [_words(tensor.detach()).sum() for tensor in tensors.values()]
    # One transfer, since each waits for its turn on a shared card.
    return dict(zip(tensors, torch.stack(sums).tolist() if sums else [], strict=True))


def _words(tensor: Tensor) -> Tensor:
    """As 64-bit words where it can be, since a sum of narrower ones first widens them all."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if tensor.is_contiguous() and not tensor.storage_offset() and tensor.nbytes % 8 == 0:
        return tensor.view(-1).view(torch.int64) if tensor.numel() else tensor.long()
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])
