"""What a scatter loses by adding into half precision, where it rounds after each term."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.torch_compat.operators import (
    MASKED_INDEX,
    map_arguments,
    named_arguments,
    operator_name,
)


def scatter_error(
    operator: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    dtype: torch.dtype,
    seed: int,
) -> Tensor | None:
    """For one order of the terms, on the CPU. None if the operator is no scatter that adds."""
    named = named_arguments(operator, args, kwargs)
    if not _adds(operator_name(operator), named):
        return None
    # A card's own operator may add in float32. The CPU's rounds as an atomic addition does.
    named = dict(zip(named, map_arguments(_on_cpu, named.values()), strict=True))
    start = named["self"].to(dtype).flatten()
    places, terms = (each.flatten() for each in _places_and_terms(named))
    if not named.get("include_self", True):
        start = start.index_fill(0, places, 0)
    if seed % 2:  # Threads take their turns in any order.
        order = torch.randperm(len(places), generator=torch.Generator().manual_seed(seed))
        places, terms = places[order], terms[order]
    terms = terms.to(dtype)
    rounded = start.index_put((places,), terms, accumulate=True)
    exact = start.double().index_add(0, places, terms.double())
    error: Tensor = (rounded - exact).nan_to_num(0, 0, 0).reshape(named["self"].shape)
    return error


def _adds(name: str, named: Mapping[str, Any]) -> bool:
    if "index_put" in name:
        return bool(named.get("accumulate", "accumulate" in name))
    is_sum = name.startswith("scatter_add") or named.get("reduce") in ("sum", "add")
    return name.startswith("scatter") and is_sum


def _places_and_terms(named: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """Each term, beside the number of the element that it is added to."""
    numbers = torch.arange(named["self"].numel()).reshape(named["self"].shape)
    if "mask" in named:
        places = MASKED_INDEX(numbers, named["mask"], named["indices"], 0)
        terms = torch.where(named["mask"], named["values"], 0)
    elif "indices" in named:
        places, terms = torch.ops.aten.index(numbers, named["indices"]), named["values"]
    else:
        places = numbers.gather(named["dim"], named["index"])
        source = named["src"] if "src" in named else torch.tensor(named["value"])
        terms = source[tuple(map(slice, places.shape[: source.dim()]))]
    return tuple(torch.broadcast_tensors(places, terms))


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
