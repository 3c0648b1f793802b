"""Models whose weights are in more than one dtype."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.checker.model.quantised import is_float8


def named_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()


def float_dtypes(tensors: Iterable[Tensor]) -> list[torch.dtype]:
    """Those that a cast would change, each once."""
    floats = (tensor for tensor in tensors if tensor.is_floating_point() and not is_float8(tensor))
    return list(dict.fromkeys(tensor.dtype for tensor in floats))


def weight_dtypes(module: nn.Module) -> list[torch.dtype]:
    return float_dtypes(weight for _, weight in named_weights(module))


def kept_in_float32(module: nn.Module, dtype: torch.dtype | None) -> list[Tensor]:
    """The weights that transformers leaves in float32 when it loads a model in this dtype."""
    lists: dict[torch.dtype | None, tuple[str, ...]] = {
        torch.float16: ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
        torch.bfloat16: ("_keep_in_fp32_modules_strict",),
    }
    kept: dict[int, Tensor] = {}
    for part in module.modules() if dtype in lists else ():
        globs = [glob for name in lists[dtype] for glob in getattr(part, name, None) or ()]
        pattern = "|".join(globs).replace("*", ".*")
        for name, weight in named_weights(part) if globs else ():
            if weight.dtype == torch.float32 and re.search(pattern, name):
                kept[id(weight)] = weight
    return list(kept.values())


def notes_on_cast(before: nn.Module, after: nn.Module) -> Iterator[str]:
    pairs = zip(named_weights(before), named_weights(after), strict=True)
    if all(old.dtype == new.dtype for (_, old), (_, new) in pairs):
        return
    if len(dtypes := weight_dtypes(before)) > 1:
        names = " and ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        yield f"The weights were in {names}, and were cast. The dtype as_built leaves them alone."
    if len(weight_dtypes(after)) > 1:
        yield "Some weights stay in float32, as transformers keeps them."
