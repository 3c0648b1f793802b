"""Finds the tensors in nested values."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import inspect
import types
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from itertools import chain
from numbers import Number
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model import quantised, shards
from pytest_e2e_accuracy.checker.reference.widened import Widened

T = TypeVar("T")
_LARGE = 2**18
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN = (
    *(Tensor, Number, str, UserString, bytes, bytearray, range, slice, types.NoneType),
    *(type, enum.Enum, types.ModuleType, torch.dtype, torch.device, torch.layout),
)
_CLOSED = (nn.Module, types.FunctionType, types.MethodType, functools.partial, Iterator)


def named_values(
    value: object, name: str = ""
) -> Iterator[tuple[str, Tensor | bool | int | float]]:
    """Each tensor and number in containers, dataclasses and plain objects, by dotted path."""
    for path, leaf in _walk(value, name, ancestors=()):
        if isinstance(leaf, Tensor | bool | int | float):
            yield path, leaf


def named_tensors(value: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    return ((path, leaf) for path, leaf in named_values(value, name) if isinstance(leaf, Tensor))


def closed_places(value: object, name: str = "") -> Iterator[str]:
    """The paths of what may hold a tensor but cannot be looked into, such as a generator."""
    for path, leaf in _walk(value, name, ancestors=()):
        if not isinstance(leaf, _PLAIN):
            yield f"{path or 'the result'} ({type(leaf).__name__})"


def _walk(value: object, name: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, object]]:
    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        yield name, torch.from_numpy(numpy.array(value))
    elif isinstance(value, Set):  # The order of tensors in one differs from run to run.
        inside = (_walk(each, "", (*ancestors, id(value))) for each in value)
        if id(value) not in ancestors and any(isinstance(v, Tensor) for _, v in chain(*inside)):
            yield name, value
    elif (children := _children(value)) is None:
        yield name, value
    elif id(value) not in ancestors:
        for part, child in children:
            yield from _walk(
                child, f"{name}.{part}" if name else str(part), (*ancestors, id(value))
            )


def _children(value: Any) -> list[tuple[object, object]] | None:
    if isinstance(value, _PLAIN):
        return None
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Sequence | ValuesView):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, numpy.ndarray):
        return list(enumerate(value.flat)) if value.dtype == object else []
    if isinstance(value, _CLOSED):
        return None
    if dataclasses.is_dataclass(value):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    slots = _slots(type(value))
    if not (slots or hasattr(value, "__dict__")):
        return None
    attributes = {k: getattr(value, k, None) for k in slots} | getattr(value, "__dict__", {})
    # The numbers in an object such as a cache are its settings, not results.
    return [(k, v) for k, v in attributes.items() if not isinstance(v, bool | int | float)]


def _slots(kind: type) -> list[str]:
    owners = (owner for owner in kind.__mro__ if "__slots__" in vars(owner))
    return [k for owner in owners for k, v in vars(owner).items() if inspect.ismemberdescriptor(v)]


def distinct_tensors(value: object) -> list[Tensor]:
    return list({id(tensor): tensor for _, tensor in named_tensors(value)}.values())


@runs_their_code
def map_tensors(function: Callable[[Tensor], Tensor], value: T) -> T:
    """A deep copy of `value` with `function` applied once to each distinct tensor."""
    return copy.deepcopy(value, {id(t): function(t) for t in distinct_tensors(value)})


def with_same_strides(tensor: Tensor, copy: Callable[[Tensor], Tensor]) -> Tensor:
    """Copy all the memory that a tensor spans, since `to` keeps only dense layouts."""
    span = tensor.as_strided((_span(tensor.shape, tensor.stride()),), (1,))
    return copy(span).as_strided(tensor.shape, tensor.stride())


def is_strided(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def private_copy(value: Any) -> Any:
    """Of a strided tensor, laid out alike. Anything else is returned as it is."""
    return with_same_strides(value.detach(), Tensor.clone) if is_strided(value) else value


def _span(shape: Any, strides: Any) -> int:
    if 0 in shape:
        return 0
    return 1 + sum(int((size - 1) * stride) for size, stride in zip(shape, strides, strict=True))


def is_large(weight: Tensor) -> bool:
    """Worth sharing between runs, and plain enough for that."""
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return False
    is_dense = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    is_float = weight.is_floating_point() and not quantised.is_float8(weight)
    return is_dense and is_float and weight.numel() >= _LARGE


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


def unchanged(tensor: Tensor, original: Tensor) -> bool:
    now, before = dense(tensor.detach()), dense(original.detach().to(tensor.device))
    before = before.to(now.dtype)
    if now.shape != before.shape:
        return False
    return torch.equal(now, before) or bool(((now == before) | now.isnan() & before.isnan()).all())


@runs_their_code
def dense(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Widened):
        return tensor.clone()
    if shards.is_sharded(tensor):
        return shards.gathered(tensor)
    if quantised.is_packed(tensor):
        return quantised.bits(tensor)
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    return quantised.computable(tensor) if tensor.layout == torch.strided else tensor.to_dense()
