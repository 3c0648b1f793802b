"""What each dtype option means, and how much it rounds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    storage: torch.dtype
    """Of weights and inputs."""
    compute: torch.dtype
    unit: float
    """The relative error that one operator may add."""
    casts: bool = True
    """If not, each tensor keeps its dtype, and those above are only the model's coarsest."""
    mixes: frozenset[torch.dtype] = frozenset()
    """The dtypes in which a mixed model was seen to round."""
    tf32: bool = False
    """Products and convolutions may cut their float32 operands to 10 bits of mantissa."""

    @property
    def cast(self) -> torch.dtype | None:
        return self.storage if self.casts else None

    @property
    def rounded(self) -> frozenset[torch.dtype]:
        return self.mixes or frozenset({self.compute})

    @property
    def autocast(self) -> torch.dtype | None:
        return None if self.compute == self.storage else self.compute

    @contextmanager
    def autocasting(self, device: torch.device) -> Iterator[None]:
        try:
            with torch.autocast(device.type, self.autocast) if self.autocast else nullcontext():
                yield
        finally:  # Inside a caller's own autocast, the cast weights would outlast their call.
            torch.clear_autocast_cache()


# In half precision an operator's error is the rounding of its result. In float32 it is mostly the
# rounding of its running sum, which for a model's dot products is up to thirty times that.
PRECISIONS = {
    "float32": Precision(torch.float32, torch.float32, 2.0**-19),
    "bfloat16": Precision(torch.bfloat16, torch.bfloat16, 2.0**-8),
    "float16": Precision(torch.float16, torch.float16, 2.0**-11),
    "amp_bf16": Precision(torch.float32, torch.bfloat16, 2.0**-8),
    "amp_fp16": Precision(torch.float32, torch.float16, 2.0**-11),
    "tf32": Precision(torch.float32, torch.float32, 2.0**-11, tf32=True),
    "as_built": Precision(torch.float32, torch.float32, 2.0**-19, casts=False),
}
ROUNDED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_HALVES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
FLOAT64 = Precision(torch.float64, torch.float64, 2.0**-48)


def unit_of(dtype: torch.dtype, tf32: bool = False) -> float:
    """Of one tensor, such as a kernel's."""
    widest = PRECISIONS["tf32" if tf32 else "float32"]
    return PRECISIONS[_HALVES[dtype]].unit if dtype in _HALVES else widest.unit


def as_built(dtypes: Iterable[torch.dtype]) -> Precision:
    coarsest = max({*dtypes} & {*ROUNDED_DTYPES}, key=unit_of, default=torch.float32)
    return Precision(coarsest, coarsest, unit_of(coarsest), casts=False)
