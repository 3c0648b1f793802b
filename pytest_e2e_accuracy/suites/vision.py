"""What the suites with image models share."""

from __future__ import annotations

import math
from collections.abc import Sequence

# For each element of the input. ResNet-50 saves about 150 for backward, and ViT-B about 300.
SAVED_IN_TRAINING = 600
ALIVE_IN_INFERENCE = 60


def count_image_activations(input_shape: Sequence[int], *, training: bool) -> int:
    return math.prod(input_shape) * (SAVED_IN_TRAINING if training else ALIVE_IN_INFERENCE)
