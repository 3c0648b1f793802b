"""Flex attention's block masks among a model's inputs."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from pytest_e2e_accuracy.checker.model.tensors import distinct_tensors


def block_tables(inputs: object) -> list[Tensor]:
    """They must agree with their mask's function. A kernel trusts them, and eager ignores them."""
    seen: dict[int, Any] = {id(tensor): tensor for tensor in distinct_tensors(inputs)}
    copy.deepcopy(inputs, seen)  # It visits every object, and here copies no tensor.
    return distinct_tensors([each for each in seen.values() if isinstance(each, BlockMask)])
