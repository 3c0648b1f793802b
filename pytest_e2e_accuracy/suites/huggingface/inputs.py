"""Derives a batch of inputs and labels from a model's class and config."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.suites.huggingface.shrink import special_tokens

IGNORED_LABEL = -100


def draw_inputs(model: Any, batch: int, length: int, padded_share: float) -> dict[str, Tensor]:
    """The last sample ends in padding: on the left, causal rows would attend to nothing."""
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    text = config.get_text_config()
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length - int(length * padded_share) :] = 0

    def tokens() -> Tensor:
        return _ordinary_tokens(config, mask.shape).masked_fill(mask == 0, _pad_token(text))

    inputs: dict[str, Tensor] = {}
    if model.main_input_name == "input_features":
        frames = 2 * config.max_source_positions
        inputs["input_features"] = torch.randn(batch, config.num_mel_bins, frames)
    else:
        inputs |= {"input_ids": tokens(), "attention_mask": mask}
    if config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": tokens(), "decoder_attention_mask": mask.clone()}
    if getattr(text, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.randint(text.type_vocab_size, mask.shape)
    if "bbox" in accepted:
        corners = torch.randint(config.max_2d_position_embeddings, (batch, length, 2, 2))
        inputs["bbox"] = corners.sort(dim=2).values.flatten(2)
    inputs |= _labels(model, mask)
    return {name: value for name, value in inputs.items() if name in accepted}


def _labels(model: Any, mask: Tensor) -> dict[str, Tensor]:
    task = type(model).__name__
    batch = len(mask)
    if "QuestionAnswering" in task:
        span = torch.randint(int(mask.sum(dim=1).min()), (2, batch)).sort(dim=0).values
        return {"start_positions": span[0].clone(), "end_positions": span[1].clone()}
    if task.endswith("Classification"):
        return {"labels": torch.randint(model.config.num_labels, (batch,))}
    labels = _ordinary_tokens(model.config, mask.shape)
    return {"labels": labels.masked_fill(mask == 0, IGNORED_LABEL)}


def _ordinary_tokens(config: Any, shape: torch.Size) -> Tensor:
    every = torch.arange(config.get_text_config().vocab_size)
    ordinary = every[~torch.isin(every, torch.tensor(sorted(special_tokens(config))))]
    return ordinary[torch.randint(len(ordinary), shape)]


def _pad_token(config: Any) -> int:
    return getattr(config, "pad_token_id", None) or 0
