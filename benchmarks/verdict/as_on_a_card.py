"""Makes Inductor cut its C++ kernels as it cuts Triton's, so that a CPU meets a card's rounding."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.kernel.conv import convolution

_LONGEST_SUM = 4096


@contextmanager
def lowering_as_on_a_card() -> Iterator[None]:
    """A kernel for each loop, a convolution's bias in the next one, and long sums in two."""
    with (
        mock.patch.object(CppScheduling, "MAX_FUSED_KERNEL_ARGS_NUM", 0),
        bias_after_the_convolution(),
        mock.patch.object(ir.Reduction, "num_splits", staticmethod(_splits)),
    ):
        yield


def bias_after_the_convolution() -> AbstractContextManager[Any]:
    return mock.patch.dict(lowering.lowerings, {torch.ops.aten.convolution.default: _then_bias})


def _then_bias(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    product = convolution(x, weight, None, *rest)
    shape = [-1, *[1] * (len(product.get_size()) - 2)]
    return product if bias is None else lowering.add(product, lowering.view(bias, shape))


def _splits(*args: Any, **named: Any) -> tuple[Any, int]:
    """Only of sums, since C++ cannot join the halves of a variance."""
    kind, terms = args[6:8] or (named["reduction_type"], named["reduction_numel"])
    return ir.ReductionHint.DEFAULT, 4 if kind == "sum" and terms > _LONGEST_SUM else 1
