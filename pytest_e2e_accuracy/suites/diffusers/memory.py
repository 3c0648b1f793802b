"""Counts the elements that a step keeps alive, by running the model on the meta device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

AT_WORK = 4
"""Tensors of the largest size that are alive at once, such as scores before and after softmax."""


def count_activations(model: nn.Module, inputs: dict[str, Any], *, training: bool) -> int:
    """No one formula fits UNets, transformers and autoencoders alike."""
    weights = {parameter.untyped_storage() for parameter in model.parameters()}
    saved: dict[torch.UntypedStorage, int] = {}

    def note(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in weights:
            saved[storage] = storage.nbytes() // tensor.element_size()

    # `meta` has no fused attention, so the scores are among these.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda none: none):
        model(**inputs)
    tables = sum(buffer.numel() for buffer in model.buffers())
    return tables + AT_WORK * max(saved.values()) + sum(saved.values()) * training
