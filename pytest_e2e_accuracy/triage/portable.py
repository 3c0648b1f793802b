"""What both triage and its scripts run. Their source goes into a script, so they use only torch."""

from collections.abc import Sequence
from typing import Any

import torch


def excess(result: Any, limits: Any) -> float:
    """How many times further off than allowed, by the worst of five measures."""
    if result is None or result.shape != limits["shape"]:
        return float("inf")
    result, value = result.detach().cpu(), limits["value"]
    result = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
    error = (result.reshape(value.shape).double() - value).masked_fill(value.isnan(), 0)
    error, value = (error != 0).double() if limits["counts"] else error, value.nan_to_num(0)
    along = (error * value).sum().abs() / value.norm().clamp(min=1e-300)
    parts = error.norm(dim=1).max(), error.norm(dim=0).max(), error.abs().max()
    measures = torch.stack([error.norm(), along, *parts])
    ratios = (measures / measures.new_tensor(limits["bound"])).where(measures != 0, 0)
    return float(ratios.nan_to_num(float("inf"), float("inf")).max())


def with_guard(device: str, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
    """Known bytes follow the tensor, so that a stray write is seen and harms nothing."""
    size = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage().size()
    memory = torch.empty(size + 2**16, dtype=torch.uint8, device=device)
    memory[size:] = 0xA5
    vars(storage := memory.untyped_storage())["guard_start"] = size
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def was_overrun(tensor: Any) -> bool:
    """Whether the bytes after its memory have been written to since this was last asked."""
    if (start := getattr(storage := tensor.untyped_storage(), "guard_start", None)) is None:
        return False
    guard = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)[start:]
    was_hit = bool((guard != 0xA5).any())
    guard.fill_(0xA5)
    return was_hit
