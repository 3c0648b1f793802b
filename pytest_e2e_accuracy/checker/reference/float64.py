"""Keeps the reference run in float64 from end to end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.reference.quantised import (
    float64_hidden_from_torchao,
    wide_scaled_product,
)
from pytest_e2e_accuracy.torch_compat.operators import (
    SCALED_PRODUCT,
    OperatorMode,
    is_mutating,
    map_arguments,
    map_leaves,
    operator_name,
    written_arguments,
)

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


_WIDEST_FIRST = (torch.float32, torch.bfloat16, torch.float16)


class _Widening(OperatorMode):
    opens_subclasses = True

    def __init__(self, narrowed: dict[str, torch.dtype] | None) -> None:
        super().__init__()
        self._narrowed = narrowed

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator is SCALED_PRODUCT and (wide := wide_scaled_product(args, kwargs)) is not None:
            return wide
        if kwargs.get("dtype") in WIDER:
            kwargs = {**kwargs, "dtype": WIDER[kwargs["dtype"]]}
        if operator_name(operator) == "to":  # Inside a subclass, it is not yet `_to_copy`.
            args = map_arguments(lambda a: WIDER.get(a, a) if type(a) is torch.dtype else a, args)
        if not (operator.is_view or is_mutating(operator)) and any(map(_is_narrow, args)):
            args = map_arguments(lambda a: a.to(WIDER[a.dtype]) if _is_narrow(a) else a, args)
        try:
            return operator(*args, **kwargs)
        except Exception as error:
            if self._narrowed is None or operator.is_view or is_trouble(error):
                raise
            for dtype in _WIDEST_FIRST:
                try:
                    result = _in_dtype(dtype, operator, args, kwargs)
                except Exception as narrow_error:
                    if is_trouble(narrow_error):
                        raise
                else:
                    self._narrowed[str(operator.overloadpacket)] = dtype
                    return result
            raise


@runs_their_code
def _in_dtype(
    dtype: torch.dtype, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """What it returns or writes is float64 again."""
    originals: dict[int, torch.Tensor] = {}

    def narrow(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.dtype == torch.float64):
            return dtype if value is torch.float64 else value
        originals[id(copy := value.to(dtype))] = value
        return copy

    def widen(value: Any) -> Any:
        if id(value) in originals:
            return originals[id(value)]
        return value.to(WIDER[value.dtype]) if _is_narrow(value) else value

    narrow_args, narrow_kwargs = map_leaves(narrow, (args, kwargs))
    result = operator(*narrow_args, **narrow_kwargs)
    for written in written_arguments(operator, narrow_args, narrow_kwargs):
        if id(written) in originals:
            originals[id(written)].copy_(written)
    return map_leaves(widen, result)


def _is_narrow(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in WIDER


@contextmanager
def everything_in_float64(
    narrowed: dict[str, torch.dtype] | None = None, *, for_torchao: bool = True
) -> Iterator[None]:
    """Many models cast to float32 for a softmax, norm or rotary table, whatever their dtype.

    With `narrowed`, an operator that refuses float64 runs in its widest dtype, and is noted there.
    """
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with float64_hidden_from_torchao() if for_torchao else nullcontext(), _Widening(narrowed):
            yield
    finally:
        torch.set_default_dtype(previous)
