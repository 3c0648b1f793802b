"""One call of a model: its inputs, and all else that must be equal in each run of it."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pytest_e2e_accuracy.suites.workload import Inputs

_MANY = 2**20


@dataclass(frozen=True)
class Call:
    inputs: Inputs
    training: bool
    seed: int
    input_gradients: bool = True
    gradient_scale: float = 1.0
    step: int = 0
    """How often the weights and buffers have been changed before it."""
    edge: str = ""
    """What is unusual about its inputs. Such a call can only fail a key, and never excuse one."""
    _drawn: dict[tuple[int, torch.Size], Tensor] = field(default_factory=dict, repr=False)

    def cotangent(self, key: str, output: Tensor) -> Tensor:
        """Dense, so that every element counts; small odd numbers times a power of two."""
        if output.numel() == 1:
            return torch.full_like(output, self.gradient_scale)
        draw = zlib.crc32(f"{self.seed}{key}".encode()), output.shape
        if draw not in self._drawn:
            self._drawn[draw] = _below_eight(*draw).mul_(2).sub_(7)
        scale = self.gradient_scale * 2.0 ** -round(math.log2(max(output.numel(), 1)) / 2 + 2)
        return self._drawn[draw].to(output.device).to(output.dtype).mul_(scale)


def _below_eight(seed: int, shape: torch.Size) -> Tensor:
    """Drawn one at a time, those for a language model's logits would take seconds."""
    generator, count = torch.Generator().manual_seed(seed), shape.numel()
    if count < _MANY:
        return torch.randint(8, shape, generator=generator, dtype=torch.int8)
    words = torch.empty(-(-count // 8), dtype=torch.int64).random_(generator=generator)
    return words.view(torch.int8)[:count].view(shape).bitwise_and_(7)
