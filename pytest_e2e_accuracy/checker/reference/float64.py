"""Keeps the reference run in float64 from end to end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.torch_compat.operators import OperatorMode, is_mutating, map_arguments

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


class _Widening(OperatorMode):
    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dtype") in _WIDER:
            kwargs = {**kwargs, "dtype": _WIDER[kwargs["dtype"]]}
        if not (operator.is_view or is_mutating(operator)) and any(map(_is_narrow, args)):
            args = map_arguments(lambda a: a.to(_WIDER[a.dtype]) if _is_narrow(a) else a, args)
        return operator(*args, **kwargs)


def _is_narrow(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _WIDER


@contextmanager
def everything_in_float64() -> Iterator[None]:
    """Many models cast to float32 for a softmax, norm or rotary table, whatever their dtype."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widening():
            yield
    finally:
        torch.set_default_dtype(previous)
