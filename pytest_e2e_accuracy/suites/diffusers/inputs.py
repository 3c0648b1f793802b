"""Draws what a pipeline would pass to each class: a noisy sample, a time and a prompt."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

TRAINING_STEPS = 1000
SDXL_SIZES = 6
"""The height and width of the original, of the crop's corner, and of the target."""
LARGEST_SIDE = 1024
GUIDANCE = 6000

Batch = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    batch: int
    grid: tuple[int, ...]
    tokens: int
    padded_share: float

    def image(self, channels: int) -> Tensor:
        return torch.randn(self.batch, channels, *self.grid)

    def patches(self, channels: int) -> Tensor:
        """For a model whose pipeline flattens the image."""
        return torch.randn(self.batch, math.prod(self.grid), channels)

    def prompt(self, width: int) -> Tensor:
        return torch.randn(self.batch, self.tokens, width)

    def pooled_prompt(self, width: int) -> Tensor:
        return torch.randn(self.batch, width)

    def mask(self) -> Tensor:
        """The last prompt ends in padding."""
        mask = torch.ones(self.batch, self.tokens, dtype=torch.long)
        mask[-1, self.tokens - int(self.tokens * self.padded_share) :] = 0
        return mask

    def steps(self) -> Tensor:
        return torch.randint(TRAINING_STEPS, (self.batch,))

    def shares_of_time(self) -> Tensor:
        """Powers of two, since the model multiplies them by 1000 in its own dtype.

        Any other product is up to two steps off in bfloat16. That turns the fast waves of the
        embedding into noise, and a fault would hide behind eager's error.
        """
        return 0.5 ** ((torch.randint(4, ()) + torch.arange(self.batch)) % 4)


def draw_inputs(model: Any, shape: Shape) -> Batch:
    return _DRAW_BY_CLASS[type(model).__name__](model.config, shape)


def _unet(config: Any, shape: Shape) -> Batch:
    return {"sample": shape.image(config.in_channels), "timestep": shape.steps()}


def _conditional_unet(config: Any, shape: Shape) -> Batch:
    inputs = _unet(config, shape)
    inputs["encoder_hidden_states"] = shape.prompt(config.cross_attention_dim)
    if config.addition_embed_type == "text_time":
        sizes = SDXL_SIZES * config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {
            "text_embeds": shape.pooled_prompt(
                config.projection_class_embeddings_input_dim - sizes
            ),
            "time_ids": torch.randint(LARGEST_SIDE, (shape.batch, SDXL_SIZES)),
        }
    return inputs


def _dit(config: Any, shape: Shape) -> Batch:
    return {
        "hidden_states": shape.image(config.in_channels),
        "timestep": shape.steps(),
        "class_labels": torch.randint(config.num_embeds_ada_norm, (shape.batch,)),
    }


def _prompted(config: Any, shape: Shape, width: int) -> Batch:
    return {
        "hidden_states": shape.image(config.in_channels),
        "timestep": shape.steps(),
        "encoder_hidden_states": shape.prompt(width),
    }


def _captioned(config: Any, shape: Shape) -> Batch:
    inputs = _prompted(config, shape, config.caption_channels)
    return inputs | {"encoder_attention_mask": shape.mask()}


def _sd3(config: Any, shape: Shape) -> Batch:
    inputs = _prompted(config, shape, config.joint_attention_dim)
    return inputs | {"pooled_projections": shape.pooled_prompt(config.pooled_projection_dim)}


def _packed(config: Any, shape: Shape) -> Batch:
    return {
        "hidden_states": shape.patches(config.in_channels),
        "timestep": shape.shares_of_time(),
        "encoder_hidden_states": shape.prompt(config.joint_attention_dim),
    }


def _flux(config: Any, shape: Shape) -> Batch:
    return _packed(config, shape) | {
        "pooled_projections": shape.pooled_prompt(config.pooled_projection_dim),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, *shape.grid))),
        "txt_ids": torch.zeros(shape.tokens, 3, dtype=torch.long),
    }


def _qwen_image(config: Any, shape: Shape) -> Batch:
    return _packed(config, shape) | {
        "encoder_hidden_states_mask": shape.mask(),
        "img_shapes": [(1, *shape.grid)],
    }


def _cogvideox(config: Any, shape: Shape) -> Batch:
    inputs = _prompted(config, shape, config.text_embed_dim)
    return inputs | {"hidden_states": inputs["hidden_states"].transpose(1, 2).contiguous()}


def _hunyuan_video(config: Any, shape: Shape) -> Batch:
    return _prompted(config, shape, config.text_embed_dim) | {
        "encoder_attention_mask": shape.mask(),
        "pooled_projections": shape.pooled_prompt(config.pooled_projection_dim),
        "guidance": torch.randint(GUIDANCE, (shape.batch,)),
    }


def _ltx_video(config: Any, shape: Shape) -> Batch:
    frames, height, width = shape.grid
    return _captioned(config, shape) | {
        "hidden_states": shape.patches(config.in_channels),
        "num_frames": frames,
        "height": height,
        "width": width,
        # Seconds in a latent frame, and pixels in a latent.
        "rope_interpolation_scale": (8 / 25, 32, 32),
    }


def _wan(config: Any, shape: Shape) -> Batch:
    return _prompted(config, shape, config.text_dim)


def _autoencoder(config: Any, shape: Shape) -> Batch:
    return {"sample": shape.image(config.in_channels)}


def _variational_autoencoder(config: Any, shape: Shape) -> Batch:
    """Without a draw, the variance would not reach the output."""
    return _autoencoder(config, shape) | {"sample_posterior": True}


_DRAW_BY_CLASS: dict[str, Callable[[Any, Shape], Batch]] = {
    "AutoencoderDC": _autoencoder,
    "AutoencoderKL": _variational_autoencoder,
    "AutoencoderKLWan": _variational_autoencoder,
    "CogVideoXTransformer3DModel": _cogvideox,
    "DiTTransformer2DModel": _dit,
    "FluxTransformer2DModel": _flux,
    "HunyuanVideoTransformer3DModel": _hunyuan_video,
    "LTXVideoTransformer3DModel": _ltx_video,
    "PixArtTransformer2DModel": _captioned,
    "QwenImageTransformer2DModel": _qwen_image,
    "SD3Transformer2DModel": _sd3,
    "SanaTransformer2DModel": _captioned,
    "UNet2DConditionModel": _conditional_unet,
    "UNet2DModel": _unet,
    "WanTransformer3DModel": _wan,
}
