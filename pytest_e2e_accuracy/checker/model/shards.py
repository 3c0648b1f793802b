"""Tensors that are spread over ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def gathered(sharded: Any) -> Tensor:
    """Every rank must ask at once. By way of the host, since gloo gathers little on a card."""
    mesh, own = sharded.device_mesh, sharded.to_local()
    whole = own.cpu().clone()
    for axis, placement in enumerate(sharded.placements):
        if placement.is_replicate():  # Each rank answers for its own copy.
            continue
        parts: list[Any] = [None] * mesh.size(axis)
        torch.distributed.all_gather_object(parts, whole, mesh.get_group(axis))
        is_sum = placement.is_partial()
        whole = torch.stack(parts).sum(0) if is_sum else torch.cat(parts, placement.dim)
    return whole.to(own.device)  # type: ignore[no-any-return]


def own_parts(sharded: Any, whole: Tensor) -> tuple[Tensor, Tensor] | None:
    """This rank's shard, and the part of `whole` that goes with it. None if it has no shard."""
    mesh, part = sharded.device_mesh, whole.expand(sharded.shape)
    # FSDP, on the first axis, splits what tensor parallelism has left to a rank.
    for axis, placement in reversed(list(enumerate(sharded.placements))):
        if not placement.is_replicate():
            parts, rank = part.chunk(mesh.size(axis), placement.dim), mesh.get_local_rank(axis)
            if rank >= len(parts):
                return None
            part = parts[rank]
    return sharded.to_local(), part
