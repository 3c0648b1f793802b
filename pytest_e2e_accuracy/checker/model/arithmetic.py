"""How much an operator computes."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from pytest_e2e_accuracy.checker.model.tensors import distinct_tensors
from pytest_e2e_accuracy.torch_compat.operators import computes, operator_name

_MOVES = ("copy_", "_to_copy", "detach", "lift_fresh")
_WHOLE_LAYERS = (
    "mkldnn_rnn_layer",
    "_cudnn_rnn",
    "_native_multi_head_attention",
    "_transformer_encoder_layer_fwd",
)


def arithmetic_of(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """torch's count for products and convolutions, and otherwise one for each element made."""
    if formula := flop_registry.get(operator.overloadpacket):
        with suppress(Exception):  # The formulas do not know every layout.
            return int(formula(*args, **kwargs, out_val=result))
    name = operator_name(operator)
    if "scaled_dot_product" in name:
        return int(4 * args[0].numel() * args[1].shape[-2])
    if name in _WHOLE_LAYERS:
        weights = (each for each in distinct_tensors(args[1:]) if each.ndim == 2)
        return int(2 * args[0].numel() // args[0].size(-1) * sum(map(Tensor.numel, weights)))
    if not computes(operator) or name in _MOVES:
        return 0
    results = result if isinstance(result, list | tuple) else [result]
    return sum(each.numel() for each in results if isinstance(each, Tensor))
