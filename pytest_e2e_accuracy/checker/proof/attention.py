"""Fused attention kernels in plain arithmetic, since few of them have float64."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.randomness.dropout_sites import VANISHING_RATE
from pytest_e2e_accuracy.torch_compat.operators import (
    count_of_results,
    named_arguments,
    operator_name,
)

_FUSED = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention")


def is_fused_attention(operator: Any) -> bool:
    return bool(_FUSED.match(operator_name(operator)))


def unfused(operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor | None]:
    """None stands for what only that kernel's own backward can read."""
    named = named_arguments(operator, args, kwargs)
    if named.get("dropout_p", 0) > 2 * VANISHING_RATE:
        raise NotImplementedError("its dropout mask cannot be known")
    query = named["query"]
    group = query.size(-3) // named["key"].size(-3)
    key, value = (named[name].repeat_interleave(group, -3) for name in ("key", "value"))
    scale = query.size(-1) ** -0.5 if named.get("scale") is None else named["scale"]
    bias = named.get("attn_bias", named.get("attn_mask"))
    weights = _weights((query @ key.mT).mul_(scale), bias, named.get("is_causal", False))
    results: list[Tensor | None]
    if "backward" in operator_name(operator):
        of_output = args[0]
        of_scores = of_output @ value.mT
        of_scores.sub_((of_scores * weights).sum(-1, keepdim=True)).mul_(weights)
        of_shared = (of_scores.mT @ query * scale, weights.mT @ of_output)
        results = [of_scores @ key * scale]
        results += [each.unflatten(-3, (-1, group)).sum(-3) for each in of_shared]
        results.append(None if bias is None else of_scores.sum_to_size(bias.shape))
    else:
        results = [weights @ value]
    count = count_of_results(operator)
    return [*results, *[None] * count][:count]


def _weights(scores: Tensor, bias: Tensor | None, is_causal: bool) -> Tensor:
    if bias is not None:
        scores += bias
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores.masked_fill_(future, -math.inf)
    return scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True) == -math.inf, 0)
