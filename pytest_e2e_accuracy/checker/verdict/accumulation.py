"""Takes the gradients that were there before a call out of those that it accumulated."""

from __future__ import annotations

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**22


def added(total: Tensor | None, earlier: Tensor, exact: Tensor | None) -> Tensor | None:
    """Of all that would round to this total, the nearest to `exact`, the call's own gradient.

    So the sum's rounding is no fault, however much larger the earlier gradient was.
    """
    if total is None or (total.shape, total.dtype) != (earlier.shape, earlier.dtype):
        return total
    if exact is None or exact.shape != total.shape:
        return None if torch.equal(total, earlier) else total - earlier
    result = torch.empty(total.shape, dtype=total.dtype, device=exact.device)
    chunks = (_flat(t).split(_CHUNK_ELEMENTS) for t in (result, total, earlier, exact))
    for part, summed, before, wanted in zip(*chunks, strict=True):
        summed, before = (t.to(wanted.device).to(wanted.dtype) for t in (summed, before))
        slack = summed.abs() * (torch.finfo(part.dtype).eps / 2)
        nearest = wanted.clamp(summed - before - slack, summed - before + slack)
        part.copy_(nearest.where(before.isfinite(), wanted))
    return result


def _flat(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
