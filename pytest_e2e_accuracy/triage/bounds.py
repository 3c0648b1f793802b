"""A limit on one tensor's error that is simple enough for a standalone script to apply."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.model.precision import PRECISIONS

_NOISE_FACTOR = 4.0
_MASK_VALUES = 1e8
_TIES_AMONG = 1000


def excess(result: Any, expected: Any) -> float:
    """How many times further from the expected value than rounding explains."""
    if result is None or result.shape != expected["value"].shape:
        return float("inf")
    value = expected["value"]
    error = (result.detach().to(value.device).to(value.dtype) - value)[~value.isnan()].abs()
    if not error.any():
        return 0.0
    ratios = torch.stack([error.norm() / expected["norm"], error.max() / expected["element"]])
    return float(ratios.max().nan_to_num(nan=float("inf"), posinf=float("inf")))


def excess_source() -> str:
    return inspect.getsource(excess).replace(": Any", "")


def unit_of(dtype: torch.dtype) -> float:
    """The relative error that one operator may add."""
    return max(torch.finfo(dtype).eps / 2, PRECISIONS["float32"].unit)


def expectation(reference: Tensor, samples: Sequence[Tensor]) -> dict[str, Any] | None:
    """`samples` are right but for rounding. None where they leave nothing to compare."""
    dtype = samples[0].dtype
    if any(sample.shape != reference.shape for sample in samples):
        return None
    wide = torch.complex128 if dtype.is_complex else torch.float64
    value = reference.detach().to(wide, copy=True)
    noises = [(sample.detach().to(value.device).to(wide) - value).abs() for sample in samples]
    is_continuous = dtype.is_floating_point or dtype.is_complex
    # A mask's value would swamp the norms, and a near-tie may go either way.
    compared = value.abs() < (
        min(torch.finfo(dtype).max / 4, _MASK_VALUES) if is_continuous else math.inf
    )
    for noise in noises:
        compared &= noise.isfinite() if is_continuous else noise == 0
    if not compared.any():
        return None
    sizes = value[compared].abs()
    if is_continuous:
        errors = [sizes * unit_of(dtype), *(noise[compared] for noise in noises)]
        least = torch.finfo(dtype).tiny * unit_of(dtype)
        norm = _NOISE_FACTOR * max(least, *(float(error.norm()) for error in errors))
        element = _NOISE_FACTOR * max(least, *(float(error.max()) for error in errors))
    else:
        ties = _NOISE_FACTOR * (value.numel() - sizes.numel()) + value.numel() / _TIES_AMONG
        norm, element = max(float(sizes.max()), 1.0) * math.sqrt(ties), math.inf
    return {"value": value.masked_fill_(~compared, math.nan), "norm": norm, "element": element}


def with_margin(expected: dict[str, Any], seen_excess: float) -> dict[str, Any]:
    """Limits between rounding and the error that was seen, so that neither is a close call."""
    factor = math.sqrt(min(seen_excess, 100.0))
    limits = {name: expected[name] * factor for name in ("norm", "element")}
    return {"value": expected["value"].cpu(), **limits}
