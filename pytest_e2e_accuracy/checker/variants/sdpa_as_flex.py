"""Computes a model's `scaled_dot_product_attention` by `flex_attention`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.overrides import TorchFunctionMode

from pytest_e2e_accuracy.attribution import runs_their_code


class SdpaHeads(TorchFunctionMode):
    """Notes the head size of each call that flex attention can stand in for."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    @runs_their_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and _fits(*args, **kwargs):
            self.sizes.append(_head_size(*args, **kwargs))
        return func(*args, **kwargs)


@runs_their_code
def use_flex_for_sdpa(module: nn.Module) -> None:
    forward = module.forward

    def forward_with_flex(*args: Any, **kwargs: Any) -> Any:
        with _AsFlex():
            return forward(*args, **kwargs)

    module.forward = forward_with_flex


class _AsFlex(TorchFunctionMode):
    @runs_their_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and _fits(*args, **kwargs):
            return _flex(*args, **kwargs)
        return func(*args, **kwargs)


def _fits(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> bool:
    """Flex attention takes exactly four axes, and broadcasts less."""
    if query.is_nested or not query.ndim == key.ndim == value.ndim == 4:
        return False
    same_batch = query.size(0) == key.size(0) == value.size(0)
    return same_batch and key.size(1) == value.size(1) <= query.size(1)


def _head_size(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    return min(query.size(-1), value.size(-1))


@runs_their_code
def _flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Without dropout, which the other runs leave out of attention too."""
    shape = (*query.shape[:3], key.size(2))
    mask: Any = None if attn_mask is None else attn_mask.expand(shape)
    is_boolean = mask is not None and mask.dtype == torch.bool

    def is_seen(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Any:
        if not is_boolean:
            return row >= column
        seen = mask[batch, head, row, column]
        return seen & (row >= column) if is_causal else seen

    def biased(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Any:
        return score + mask[batch, head, row, column]

    blocks = None
    if is_boolean or is_causal:
        batches, heads = shape[:2] if is_boolean else (None, None)
        blocks = create_block_mask(is_seen, batches, heads, shape[2], shape[3], query.device)
    score_mod = None if mask is None or is_boolean else biased
    is_grouped = query.size(1) != key.size(1)
    return flex_attention(query, key, value, score_mod, blocks, scale, is_grouped)
