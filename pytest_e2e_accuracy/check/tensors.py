"""Finds the tensors in nested values, and copies modules and inputs to a device and dtype."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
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


def map_tensors(function: Callable[[Tensor], Tensor], value: T) -> T:
    """A deep copy of `value` with `function` applied once to each distinct tensor."""
    distinct = {id(tensor): tensor for _, tensor in named_tensors(value)}
    return copy.deepcopy(value, {key: function(tensor) for key, tensor in distinct.items()})


def convert(tensor: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    """A copy that keeps the strides and the dynamic marks, which both decide what is compiled."""
    if dtype == torch.float64 and tensor.is_complex():
        dtype = torch.complex128
    elif dtype is None or not tensor.is_floating_point():
        dtype = tensor.dtype
    source = tensor.detach()
    if source.layout == torch.strided and not source.is_contiguous() and not _overlaps(source):
        result = torch.empty_strided(source.shape, source.stride(), dtype=dtype, device=device)
        result.copy_(source)
    else:
        # Converting on the card is far quicker, and one call to `to` would do it on the CPU.
        on_card = source if device.type == "cpu" else source.to(device)
        result = on_card.to(dtype, copy=on_card is source and source.device.type == device.type).to(device)
    vars(result).update({k: v for k, v in vars(tensor).items() if k.startswith("_dynamo")})
    return result


def _overlaps(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def copy_module(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """As `deepcopy(module).to(device, dtype)`, without ever holding a third copy."""
    copies: dict[int, Any] = {}
    for parameter in module.parameters():
        data = convert(parameter, device, dtype)
        copies[id(parameter)] = nn.Parameter(data, parameter.requires_grad)
        vars(copies[id(parameter)]).update(vars(parameter))
    for buffer in module.buffers():
        copies[id(buffer)] = convert(buffer, device, dtype)
    # A tensor held as a plain attribute keeps its dtype under `to`, but must follow the device.
    attribute_dtype = dtype if dtype == torch.float64 else None
    for submodule in module.modules():
        for _, tensor in named_tensors(vars(submodule)):
            if id(tensor) not in copies:
                copies[id(tensor)] = convert(tensor, device, attribute_dtype)
    result = copy.deepcopy(module, copies)
    for submodule in result.modules():
        # `Module.compile()` would make the eager runs compiled ones, of the original weights.
        vars(submodule).pop("_compiled_call_impl", None)
    return result
