"""A float64 weight that takes only the memory of its narrow original."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.torch_compat.operators import (
    map_arguments,
    without_memory,
    written_arguments,
)


class Widened(Tensor):
    """Each operator that reads it gets a float64 copy, which has the same values. Read-only."""

    stored: Tensor

    @staticmethod
    def __new__(cls: Any, narrow: Tensor) -> Widened:
        wide: Widened = without_memory(cls, narrow, torch.float64)
        wide.stored = narrow
        return wide

    @classmethod
    @runs_their_code
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(value, cls) for value in written_arguments(operator, args, kwargs)):
            raise TypeError(f"{operator} would change a weight that is read-only")
        if operator.is_view and isinstance(args[0], cls) and not _reinterprets(operator):
            views = operator(args[0].stored, *args[1:], **kwargs)
            return cls(views) if isinstance(views, Tensor) else [cls(view) for view in views]
        named = dict(zip(kwargs, map_arguments(_copied, kwargs.values()), strict=True))
        return operator(*map_arguments(_copied, args), **named)


def _copied(value: object) -> object:
    return value.stored.double() if isinstance(value, Widened) else value


def _reinterprets(operator: Any) -> bool:
    return operator in (torch.ops.aten.view.dtype, torch.ops.aten.view_as_complex.default)
