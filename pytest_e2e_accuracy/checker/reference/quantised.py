"""What a quantised model needs to run in float64."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.torch_compat.operators import SCALED_PRODUCT, named_arguments


def wide_scaled_product(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A product of float8 matrices. None for a float8 result, or for scales of blocks."""
    named = named_arguments(SCALED_PRODUCT, args, kwargs)
    left, right = named["self"], named["mat2"]
    scales = named["scale_a"], named["scale_b"]
    by_line = (len(left), 1), (1, right.shape[1])
    is_plain = all(
        s.numel() == 1 or s.shape == line for s, line in zip(scales, by_line, strict=True)
    )
    if not is_plain or (named.get("out_dtype") or left.dtype).itemsize == 1:
        return None
    product: Tensor = (left.double() * scales[0].double()) @ (right.double() * scales[1].double())
    return product if (bias := named.get("bias")) is None else product + bias.double()


def uses_torchao(module: nn.Module) -> bool:
    """transformers imports it for every model."""
    parts = (*module.modules(), *module.parameters(), *module.buffers())
    kinds = {kind for part in parts for kind in type(part).__mro__}
    return any(kind.__module__.startswith("torchao.") for kind in kinds)


@contextmanager
def float64_hidden_from_torchao() -> Iterator[None]:
    """Its Python refuses float64, so it alone is told float32. Its casts to that are widened."""
    if "torchao" not in sys.modules:
        yield
        return
    real: Any = Tensor.dtype

    def dtype(tensor: Tensor) -> Any:
        is_torchao = sys._getframe(1).f_globals.get("__name__", "").startswith("torchao.")
        own = real.__get__(tensor)
        return torch.float32 if is_torchao and own == torch.float64 else own

    with mock.patch.object(Tensor, "dtype", property(dtype)):
        yield
