"""Cuts a config down to the fewest layers that still have every kind of layer."""

from __future__ import annotations

from typing import Any

from pytest_e2e_accuracy.suites.huggingface.tables import Values, sizes_of, values_of

FEWEST_LAYERS = 2


def fewer_layers(real: Values) -> Values:
    """The values to change."""
    changes: Values = {}
    for key, count in sizes_of("layers", real).items():
        changes |= _cut_stack(real, key, count)
    for key, depths in values_of("stage_depths", real, list).items():
        changes[key] = [min(depth, FEWEST_LAYERS) for depth in depths]
    for key, period in sizes_of("layer_period", real).items():
        changes[key] = min(period, FEWEST_LAYERS)
    return changes


def _cut_stack(real: Values, count_key: str, count: int) -> Values:
    indices = values_of("layer_indices", real, list)
    leading = sizes_of("leading_layers", real)
    per_layer = {
        key: value
        for key, value in real.items()
        if isinstance(value, list) and len(value) == count and key not in indices
    }
    kinds = [
        [values[layer] for values in per_layer.values()]
        + [layer in listed for listed in indices.values()]
        + [layer < first for first in leading.values()]
        + [(real.get("per_layer_config") or {}).get(layer)]
        for layer in range(count)
    ]
    kept = _one_of_each_kind(kinds)
    changes: Values = {count_key: len(kept)}
    for key, values in per_layer.items():
        changes[key] = [values[layer] for layer in kept]
    for key, listed in indices.items():
        changes[key] = [new for new, layer in enumerate(kept) if layer in listed]
    for key, first in leading.items():
        changes[key] = sum(layer < first for layer in kept)
    if overrides := real.get("per_layer_config"):
        changes["per_layer_config"] = {
            new: overrides[layer] for new, layer in enumerate(kept) if layer in overrides
        }
    return changes


def _one_of_each_kind(kinds: list[list[Any]]) -> list[int]:
    firsts = [layer for layer, kind in enumerate(kinds) if kind not in kinds[:layer]]
    others = [layer for layer in range(len(kinds)) if layer not in firsts]
    return sorted(firsts + others[: max(0, FEWEST_LAYERS - len(firsts))])
