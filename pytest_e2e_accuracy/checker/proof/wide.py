"""Runs one operator of a narrow model in float64."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.proof.attention import is_fused_attention, unfused
from pytest_e2e_accuracy.checker.reference.float64 import WIDER
from pytest_e2e_accuracy.checker.reference.quantised import wide_scaled_product
from pytest_e2e_accuracy.torch_compat.operators import (
    SCALED_PRODUCT,
    is_operator,
    map_arguments,
    operator_name,
)

_FINEST = 2.0**24


class OutOfReachError(Exception):
    """Something cannot be computed in float64. The message is a clause that says what."""


@dataclass(frozen=True)
class Wide:
    device: torch.device
    """Where float64 is, for what is on the card."""

    def of(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self.of(value.device), self.of(value.dtype))
        if isinstance(value, torch.dtype):
            return WIDER.get(value, value)
        return self.device if isinstance(value, torch.device) and value.type != "cpu" else value

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        args = map_arguments(self.of, args)
        kwargs = dict(zip(kwargs, map_arguments(self.of, kwargs.values()), strict=True))
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # For what is computed from whole numbers.
        try:
            return _call(operator, args, kwargs)
        except Exception as error:
            if is_trouble(error):
                raise
            name = getattr(operator, "overloadpacket", getattr(operator, "__name__", operator))
            raise OutOfReachError(f"{name} cannot be run in float64") from error
        finally:
            torch.set_default_dtype(default)


def _call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_operator(operator):
        raise NotImplementedError  # Such as flex attention, or a fusion that has only a lowering.
    if is_fused_attention(operator):
        return unfused(operator, args, kwargs)
    if operator is SCALED_PRODUCT and (product := wide_scaled_product(args, kwargs)) is not None:
        return product
    if operator is torch.ops.aten.view.dtype and torch.float64 in (args[0].dtype, args[1]):
        raise NotImplementedError
    if operator is torch.ops.aten.round.default and args[0].dtype == torch.float64:
        # Quantisation puts each largest value on a tie, which float64's last bit must not decide.
        return args[0].mul(_FINEST).round_().div_(_FINEST).round_()
    if operator_name(operator) in ("_softmax", "_log_softmax"):
        return operator(*args[:2], False)  # No longer from half to float.
    return operator(*args, **kwargs)
