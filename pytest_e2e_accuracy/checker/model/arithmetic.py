"""How much an operator computes."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from pytest_e2e_accuracy.torch_compat.operators import computes, operator_name

_MOVES = ("copy_", "_to_copy", "detach", "lift_fresh")


def arithmetic_of(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """torch's count for products and convolutions, and otherwise one for each element made."""
    if formula := flop_registry.get(operator.overloadpacket):
        with suppress(Exception):  # The formulas do not know every layout.
            return int(formula(*args, **kwargs, out_val=result))
    if not computes(operator) or operator_name(operator) in _MOVES:
        return 0
    results = result if isinstance(result, list | tuple) else [result]
    return sum(each.numel() for each in results if isinstance(each, Tensor))
