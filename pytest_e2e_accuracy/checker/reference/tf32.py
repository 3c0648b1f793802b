"""What TF32 does to the operands of products, convolutions and attention."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SAME_MANTISSA = torch.float16
_DROPPED_BITS = 13
_MATRICES = {
    **dict.fromkeys(("mm", "bmm", "matmul", "linear", "_grouped_mm"), (0, 1)),
    **dict.fromkeys(("addmm", "addbmm", "baddbmm", "_addmm_activation"), (1, 2)),
}
_OPERANDS = {
    **_MATRICES,
    **dict.fromkeys(("convolution", "_convolution"), (0, 1)),
    **dict.fromkeys(("convolution_backward", "_trilinear", "flex_attention"), (0, 1, 2)),
    "flex_attention_backward": (0, 1, 2, 5),
    "_native_multi_head_attention": (0, 1, 2, 5, 7),
    "_transformer_encoder_layer_fwd": (0, 3, 5, 14, 16),
}
# cuBLAS rounds operands. Triton truncates them, which shrinks every product and so adds up over
# the layers. Samples take turns: all products truncate, none does, and some do.
_SHARES_TRUNCATED = (1.0, 0.0, 0.5)


class Operands:
    """Those of one sample. `noise` gives a relative error for each element of a tensor."""

    def __init__(self, seed: int, noise: Callable[[Tensor], Tensor]) -> None:
        self._share = _SHARES_TRUNCATED[seed % len(_SHARES_TRUNCATED)]
        self._random, self._noise = random.Random(seed), noise

    def of(self, operator: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The operator's arguments, as the hardware might read them."""
        places = _OPERANDS.get(name := operator.removesuffix("_"), ())
        # An outer product, such as a rotary table, has no sum for a tensor core to make.
        if not places or (name in _MATRICES and args[places[0]].size(-1) == 1):
            return args
        truncates = self._random.random() < self._share
        return tuple(
            self._cut(arg, truncates) if place in places and _is_float32(arg) else arg
            for place, arg in enumerate(args)
        )

    def _cut(self, operand: Tensor, truncates: bool) -> Tensor:
        """What fits in TF32, such as a mask, stays exact."""
        noisy = _in_tf32(operand.addcmul(operand, self._noise(operand)), truncates)
        keep = (_in_tf32(operand, truncates=True) == operand) | ~noisy.isfinite()
        return torch.where(keep | operand.isnan(), operand, noisy)


def _in_tf32(value: Tensor, truncates: bool) -> Tensor:
    half = 0 if truncates else 1 << (_DROPPED_BITS - 1)
    return ((value.view(torch.int32) + half) & -(1 << _DROPPED_BITS)).view(torch.float32)


def _is_float32(value: object) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return is_dense and getattr(value, "dtype", None) == torch.float32
