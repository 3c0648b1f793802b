"""What another order of adding does to a sum in float32."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.torch_compat.operators import is_mutating, named_arguments, operator_name

_REDUCES = re.compile(r"sum|mean|var|avg_pool|_norm|softmax")
_ADDS = re.compile(r"(add|sub|rsub|fma)$")
_SCATTERS = re.compile(r"index_put|index_add|scatter_(add|reduce)|embedding_dense_backward")
_PRODUCTS = re.compile(r"mm$|convolution")
_CENTRES = re.compile(r"(native|cudnn|miopen)_(batch|group|layer)_norm(_backward)?")
_WIDE = (torch.float32, torch.float64)
_STEP = 2.0**-23
_ALIKE = 2.0**-17
"""Terms that would be equal, had a sample not added its noise to each."""
_MOST_ASSUMED = 2**14
_LONGEST_RUN = 4096
"""Inductor's C++ starts a new partial sum after so many terms."""
_STRETCHES = 8


def with_summation_noise(
    operator: Any,
    args: tuple[Any, ...],
    sizes: list[int],
    generator: torch.Generator,
    in_products: bool = False,
) -> tuple[Any, ...]:
    """`sizes` counts the elements of each of the operator's results.

    A running sum of n terms is off by as much as if each term were, by about sqrt(n) roundings.
    Unlike the result's own rounding, that does not shrink where the terms cancel.
    """
    name = operator_name(operator)
    # Their shapes do not tell how many terms meet, so many are assumed.
    is_open = bool(_SCATTERS.search(name) or (in_products and _PRODUCTS.search(name)))
    if not (is_open or _ADDS.match(name) or _REDUCES.search(name)):
        return args
    results = min(filter(None, sizes), default=1)

    def noisy(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype in _WIDE and value.numel()):
            return value
        if value.device.type != generator.device.type or value.layout != torch.strided:
            return value
        known, assumed = value.numel() // results, min(value.numel(), _MOST_ASSUMED) * is_open
        noise = _noise(value, max(1, known, assumed), generator)
        if known > 1 and not is_open:
            _add_by_stretch(noise, known, generator)
        is_exact = (value == value.round()) | value.isinf()
        return torch.where(is_exact, value, value.addcmul(value, noise))

    kept = int(is_mutating(operator))
    return (*args[:kept], *map(noisy, args[kept:]))


def keep_noise_of_statistics(
    operator: Any, args: tuple[Any, ...], noisy_args: tuple[Any, ...], results: list[Any]
) -> None:
    """A norm takes its terms' noise out again, with their mean and spread. This puts it back.

    A real sum's error moves a whole channel or row alike, and does not average out in a later sum.
    """
    name = operator_name(operator)
    if not _CENTRES.fullmatch(name) or (output := results[0]) is None:
        return
    exact, noisy = (named_arguments(operator, each, {}) for each in (args, noisy_args))
    summed = next(key for key in ("grad_out", "grad_output", "input") if key in exact)
    saved = (exact[key] for key in ("rstd", "save_invstd", "save_var") if key in exact)
    terms, weight, rstd = exact[summed], exact.get("weight"), next(saved, results[2])
    if noisy[summed] is terms or rstd is None or not rstd.numel():
        return
    if "group" in name:
        rstd = rstd.repeat_interleave(terms.shape[1] // rstd.shape[1], 1)
    trailing = 0 if "layer" in name else terms.dim() - 2
    noise = (noisy[summed] - terms).nan_to_num_(0)
    for gain in (rstd,) if weight is None else (rstd, weight):
        noise.mul_(gain.reshape(*gain.shape, *[1] * trailing))
    # Once leaves the statistics' error alone. Twice also keeps each term's, which tips a ReLU.
    output.sub_(noise, alpha=2)


def _noise(value: Tensor, terms: int, generator: torch.Generator) -> Tensor:
    # A step of one size, so that each near-tie is tipped in half of the samples.
    noise = _signs(torch.empty_like(value), generator).mul_(_STEP * math.sqrt(terms))
    if terms == 1:
        return noise
    # Equal terms, as behind an average pool, are all rounded the same way, and that adds up.
    repeats = torch.zeros_like(value, dtype=torch.bool)
    for axis in (axis for axis, size in enumerate(value.shape) if size > 1):
        repeats |= value.isclose(value.roll(1, axis), rtol=_ALIKE, atol=0)
    pitch = torch.empty((), device=value.device).uniform_(2**10, 2**11, generator=generator)
    drift = (value.frexp().mantissa * pitch).sin_().mul_(_STEP * min(terms, _LONGEST_RUN) / 4)
    return noise.add_(drift.masked_fill_(~repeats, 0))


def _add_by_stretch(noise: Tensor, terms: int, generator: torch.Generator) -> None:
    """Terms of one sign, as one image's gradients may be, make the running sum large.

    Its rounding stays when the next stretch cancels them. Noise of each term's own averages out.
    """
    step = _STEP * math.sqrt(min(terms, _LONGEST_RUN)) / 4
    for axis, size in enumerate(noise.shape):
        stretch = torch.arange(size, device=noise.device) * _STRETCHES // size
        noise.movedim(axis, -1).add_(_signs(noise.new_empty(_STRETCHES), generator)[stretch] * step)


def _signs(empty: Tensor, generator: torch.Generator) -> Tensor:
    return empty.bernoulli_(0.5, generator=generator).mul_(2).sub_(1)
