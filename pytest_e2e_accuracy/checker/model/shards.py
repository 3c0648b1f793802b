"""Tensors that are spread over ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def gathered(sharded: Any) -> Tensor:
    """Every rank must ask at once. By way of the host, since gloo gathers little on a card."""
    own, shards = sharded.to_local(), [None] * sharded.device_mesh.size()
    torch.distributed.all_gather_object(shards, own.cpu().clone())
    return torch.cat(shards, sharded.placements[0].dim).to(own.device)  # type: ignore[arg-type]


def own_parts(sharded: Any, whole: Tensor) -> tuple[Tensor, Tensor] | None:
    """This rank's shard, and the part of `whole` that goes with it. None if it has no shard."""
    mesh = sharded.device_mesh
    parts = whole.expand(sharded.shape).chunk(mesh.size(), sharded.placements[0].dim)
    rank = mesh.get_local_rank()
    return (sharded.to_local(), parts[rank]) if rank < len(parts) else None
