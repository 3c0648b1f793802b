"""Tensors whose storage no dtype may cast: float8, and subclasses such as torchao's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.torch_compat import operators


def is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def is_packed(tensor: Tensor) -> bool:
    """It stands for floats, and holds whole numbers or float8, with their scales."""
    return operators.is_foreign_subclass(type(tensor)) and not all(map(_is_scale, parts(tensor)))


def is_quantised(tensor: Tensor) -> bool:
    return is_float8(tensor) or is_packed(tensor)


def parts(tensor: Any) -> Iterator[Tensor]:
    if not operators.is_foreign_subclass(type(tensor)):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(part := getattr(tensor, name), Tensor):
            yield from parts(part)


def scales(packed: Tensor) -> list[Tensor]:
    return list(filter(_is_scale, parts(packed)))


def bits(packed: Tensor) -> Tensor:
    return torch.cat([part.contiguous().view(-1).view(torch.uint8) for part in parts(packed)])


def copy_packed(packed: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """With the same values and scales. Only the dtype that it stands for changes."""
    if not operators.is_foreign_subclass(type(packed)):
        return packed.detach().to(device, copy=True)
    # torchao refuses float64. The reference run widens what the subclass computes.
    dtype = torch.float32 if dtype == torch.float64 else dtype or packed.dtype
    names, context = packed.__tensor_flatten__()
    context = operators.map_leaves(lambda v: dtype if v is packed.dtype else v, context)
    with operators.unobserved():
        inner = {name: copy_packed(getattr(packed, name), device, None) for name in names}
        return type(packed).__tensor_unflatten__(inner, context, packed.shape, packed.stride())


def computable(tensor: Tensor) -> Tensor:
    """Few operators take float8, and float32 holds all of its values."""
    return tensor.float() if is_float8(tensor) else tensor


def _is_scale(part: Tensor) -> bool:
    return (part.is_floating_point() or part.is_complex()) and not is_float8(part)
