"""Runs a model with clean arithmetic and random rounding, to sample what rounding can do to it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.model.precision import Precision
from pytest_e2e_accuracy.checker.model.tensors import is_strided
from pytest_e2e_accuracy.checker.randomness.torch_state import float32_products
from pytest_e2e_accuracy.checker.reference import tf32
from pytest_e2e_accuracy.checker.reference.summation import (
    keep_noise_of_statistics,
    with_summation_noise,
)
from pytest_e2e_accuracy.torch_compat.operators import (
    CAST,
    SOFTMAX_BACKWARD,
    OperatorMode,
    as_list,
    computes,
    is_mutating,
    map_arguments,
    operator_name,
    unfused_attention,
)

# The noise is this many times true rounding, so that a ReLU or a router that true rounding can flip
# is flipped in some of a few samples.
AMPLIFICATION = 2.5
# Uniform noise of this reach, with the rounding that follows it, has that spread.
_REACH_IN_EPS = 0.85
_MAY_CANCEL = re.compile(r"sum|mean|_norm")


@contextmanager
def random_rounding(
    precision: Precision, seed: int, reorders_sums: bool = False, errs_alike: bool = False
) -> Iterator[None]:
    """With `errs_alike`, many values share an error, so it does not average out in their sum."""
    is_half = precision.compute.itemsize == 2
    kind = (_OnAGrid if is_half else _ShiftingNorms) if errs_alike else _RandomRounding
    noise = kind(precision, seed, reorders_sums or kind is _ShiftingNorms)
    # A fused attention kernel rounds inside, where no noise could be added.
    # The device's own TF32 would count a second time, on top of ours.
    with unfused_attention(), float32_products(tf32=False), noise:
        yield


class _RandomRounding(OperatorMode):
    """Redoes each operator in the next wider dtype, and rounds the result with noise.

    Only results in the case's own dtypes are rounded, so what a half model computes in float32
    stays as accurate as it is. A result that needs no rounding gets no noise, which keeps masks,
    copies and maxima exact.
    """

    opens_subclasses = True
    _shifts_norms = False

    def __init__(self, precision: Precision, seed: int, reorders_sums: bool) -> None:
        super().__init__()
        self._reorders_sums = reorders_sums
        self._narrow = precision.rounded
        self._wide = torch.float64 if torch.float32 in self._narrow else torch.float32
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}
        noise = partial(self._noise, narrow=tf32.SAME_MANTISSA)
        self._operands = tf32.Operands(seed, noise) if precision.tf32 else None

    @runs_their_code
    def call_higher_order(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        args = self._operands.of(operator.__name__, args) if self._operands else args
        return operator(*args, **kwargs)

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not computes(operator) or not any(isinstance(a, Tensor | list | tuple) for a in args):
            return operator(*args, **kwargs)
        if operator is SOFTMAX_BACKWARD:
            return self._softmax_backward(*args)
        if _truncates(operator, args, kwargs) and self._rounding(args[0]) == torch.float32:
            return operator(self._snapped(args[0]), **kwargs)
        if self._operands:
            args = self._operands.of(operator_name(operator), args)
        if is_mutating(operator):
            precise = self._precisely(operator, args, kwargs, args[0])
            result = operator(*args, **kwargs)
        else:
            result = operator(*args, **kwargs)
            if not any(map(self._is_rounded, as_list(result))):
                return self._in_another_order(operator, args, kwargs, result)
            precise = self._precisely(operator, args, kwargs, result)
        outputs = as_list(result)
        for output, exact in zip(outputs, precise or [None] * len(outputs), strict=True):
            if self._is_rounded(output):
                self._round_into(output, exact)
        return result

    def _in_another_order(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> Any:
        """Of a half model's sum in float32. Where its terms cancel, no other error hides that."""
        outputs = enumerate(as_list(result))
        sums = {n: each for n, each in outputs if is_strided(each) and each.dtype == torch.float32}
        is_reordered = sums and self._reorders_sums and _MAY_CANCEL.search(operator_name(operator))
        if is_reordered and (others := self._precisely(operator, args, kwargs, result)):
            for position, output in sums.items():
                output.copy_(others[position])
        return result

    def _softmax_backward(
        self, gradient: Tensor, weights: Tensor, dim: int, input_dtype: torch.dtype
    ) -> Tensor:
        """Fused attention takes each row's sum from its rounded output, in the compute dtype.

        That one error is shared by the whole row, and so does not average out. In deep layers,
        whose keys are all alike, it is most of the error of the query's and key's gradients.
        """
        narrow = tf32.SAME_MANTISSA if self._operands else self._rounding(gradient)
        gradient, weights = gradient.to(self._wide), weights.to(self._wide)
        row_sums = (gradient * weights).sum(dim, keepdim=True)
        exact = (gradient - row_sums.addcmul(row_sums, self._noise(row_sums, narrow))).mul_(weights)
        result = exact.to(input_dtype, copy=True)
        if self._is_rounded(result):
            self._round_into(result, exact)
        return result

    def _snapped(self, value: Tensor) -> Tensor:
        """An index computed in floats, such as a position's bucket, often lands on a whole number.

        Noise would tip it in every sample, and the bound would then allow any fault.
        """
        whole = value.round()
        return torch.where(
            (value - whole).abs() <= 16 * _reach(torch.float32) * whole.abs(), whole, value
        )

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]

    def _rounding(self, value: Tensor) -> torch.dtype:
        return value.dtype if value.dtype in self._narrow else min(self._narrow, key=_reach)

    def _noise(self, like: Tensor, narrow: torch.dtype) -> Tensor:
        generator, reach = self._generator(like.device), _reach(narrow)
        return torch.empty_like(like).uniform_(-reach, reach, generator=generator)

    def _error(self, value: Tensor, narrow: torch.dtype) -> Tensor:
        return self._noise(value, narrow).mul_(value)

    def _is_rounded(self, value: object) -> bool:
        return (
            isinstance(value, Tensor)
            and value.dtype in self._narrow
            and value.layout == torch.strided
            and value.numel() > 0
        )

    def _precisely(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> Any:
        def widen(value: Any) -> Any:
            # Always a copy: batch norm updates its statistics without saying so.
            if isinstance(value, Tensor) and (value.is_floating_point() or is_mutating(operator)):
                dtype = self._wide if value.dtype in self._narrow else value.dtype
                return value.to(dtype, copy=True)
            return self._wide if isinstance(value, torch.dtype) and value in self._narrow else value

        wide_args = map_arguments(widen, args)
        exact_args = wide_args if self._shifts_norms else ()  # They take memory on the card.
        if self._reorders_sums and isinstance(args[0], Tensor):
            sizes = [each.numel() for each in as_list(result) if isinstance(each, Tensor)]
            generator = self._generator(args[0].device)
            wide_args = with_summation_noise(operator, wide_args, sizes, generator)
        wide_kwargs = dict(zip(kwargs, map_arguments(widen, kwargs.values()), strict=True))
        try:
            results = as_list(operator(*wide_args, **wide_kwargs))
        except Exception as error:  # Some kernels exist in few dtypes.
            if is_trouble(error):
                raise
            return None
        if self._shifts_norms:
            keep_noise_of_statistics(operator, exact_args, wide_args, results)
        return results

    def _round_into(self, output: Tensor, exact: Tensor | None) -> None:
        if any(s == 0 and n > 1 for s, n in zip(output.stride(), output.shape, strict=True)):
            return  # Expanded, so not writable.
        value = output.to(self._wide) if exact is None else exact
        noise = self._error(value, output.dtype)
        if output.dtype == torch.float32:
            # Here running sums are no wider than results, so their error is rounding too.
            generator = self._generator(value.device)
            spread = torch.empty_like(value).normal_(0, AMPLIFICATION, generator=generator)
            noise.addcmul_(spread, output - value)
        noisy = noise.add_(value).to(output.dtype)
        nearest = value.to(output.dtype)
        keep = ~noisy.isfinite() if exact is None else ~noisy.isfinite() | (nearest == value)
        output.copy_(torch.where(keep, nearest, noisy))


class _OnAGrid(_RandomRounding):
    """Really rounds, on a grid of a random scale, so that alike values get alike errors.

    Those do not average out in a sum. Values bunch where a norm's backward gets a cotangent, which
    has only a few values.
    """

    def _error(self, value: Tensor, narrow: torch.dtype) -> Tensor:
        scale = value.new_empty(()).uniform_(0.5, 1, generator=self._generator(value.device))
        return (value * scale).to(narrow).to(value.dtype).div_(scale).sub_(value)


class _ShiftingNorms(_RandomRounding):
    """The error of a norm's sums moves all of its results alike."""

    _shifts_norms = True


def _reach(dtype: torch.dtype) -> float:
    return _REACH_IN_EPS * torch.finfo(dtype).eps


def _truncates(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    to_integer = kwargs.get("dtype") in (torch.int32, torch.int64)
    return operator is CAST and to_integer and args[0].is_floating_point()
