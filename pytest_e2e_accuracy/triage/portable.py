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


def saved_tensor(value: Any) -> Any:
    """A tensor as its memory on the host and its layout, since a kernel may misread either."""
    if isinstance(value, torch.Generator):
        return None
    if isinstance(value, torch.memory_format | torch.layout):
        return {"constant": str(value).removeprefix("torch.")}
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides, offset = tuple(value.shape), value.stride(), int(value.storage_offset())
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = value.detach().as_strided((offset + last + 1 if value.numel() else 0,), (1,), 0)
    layout = (shape, strides, offset if value.numel() else 0)
    return {"memory": memory.to("cpu", copy=True), "layout": layout, "stays": value.is_cpu}


def call_saved(operator: Any, saved: Any, device: str) -> list[Any]:
    """The operator's outputs, and then its tensor arguments as it left them."""
    tensors = []

    def load(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [load(item) for item in value]
        if isinstance(value, torch.device):
            return value if value.type == "cpu" else torch.device(device)
        if not isinstance(value, dict):
            return value
        if "constant" in value:
            return getattr(torch, value["constant"])
        memory = value["memory"].to("cpu" if value["stays"] else device, copy=True)
        tensors.append(memory.as_strided(*value["layout"]))
        return tensors[-1]

    args, kwargs = saved
    result = operator(*load(args), **{name: load(value) for name, value in kwargs.items()})
    results = result if isinstance(result, list | tuple) else [result]
    return [each for each in results if isinstance(each, torch.Tensor)] + tensors
