"""Estimates how many elements a transformer's step keeps alive."""

from __future__ import annotations

from typing import Any

from pytest_e2e_accuracy.suites.huggingface import configs
from pytest_e2e_accuracy.suites.huggingface.inputs import image_shape, main_input
from pytest_e2e_accuracy.suites.huggingface.tables import size_of, sizes_of
from pytest_e2e_accuracy.suites.vision import count_image_activations

# Tensors that a layer saves for backward, by their size.
SAVED_WIDTHS = 12
SAVED_FEED_FORWARDS = 3
SAVED_SCORES = 1.25
SAVED_LOGITS = 4
SCORES_AT_WORK = 3


def count_activations(model: Any, batch: int, length: int, *, training: bool) -> int:
    if main_input(model) == "pixel_values":
        return count_image_activations((batch, *image_shape(model.config)), training=training)
    values = configs.settings(model.config.get_text_config())
    width = size_of("width", values)
    feed_forward = size_of("feed_forward", values, 4 * width)
    feed_forward *= size_of("experts_per_token", values, 1)
    depths, heads = sizes_of("layers", values), size_of("heads", values, 1)
    positions = max(length, size_of("audio_positions", values))

    def of_layer(tokens: int) -> float:
        scores = SAVED_SCORES * heads * tokens
        return tokens * (SAVED_WIDTHS * width + SAVED_FEED_FORWARDS * feed_forward + scores)

    layers = max(depths.values(), default=1)
    saved = layers * of_layer(positions)
    if model.config.is_encoder_decoder:
        decoders = max((n for key, n in depths.items() if "decoder" in key), default=layers)
        encoders = max((n for key, n in depths.items() if "decoder" not in key), default=layers)
        # A decoder's layer also attends to the encoder, whose sequence may be far longer.
        across = length * (SAVED_WIDTHS * width / 3 + SAVED_SCORES * heads * positions)
        across += 2 * positions * width
        saved = encoders * of_layer(positions) + decoders * (of_layer(length) + across)
        layers = 2 * decoders  # For the cache.
    has_head = model.get_output_embeddings() is not None
    logits = SAVED_LOGITS * length * size_of("vocabulary", values) * has_head
    cache = 2 * positions * width * layers
    at_work = max(logits, SCORES_AT_WORK * heads * positions**2)
    return int(batch * (at_work + (saved if training else of_layer(positions) + cache)))
