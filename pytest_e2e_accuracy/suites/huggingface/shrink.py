"""Derives the `shallow` and `tiny` configs from the real one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedConfig

from pytest_e2e_accuracy.suites.huggingface.tables import row, size_of, sizes_of, table

FEWEST_LAYERS = 2
INIT_KEYS = ("initializer_range", "init_std")
TINY_GAINS = (0.5, 1.0)
"""Below this range a branch hardly reaches the output; above it, softmax saturates."""

Values = dict[str, Any]


def shrink(config: Any, size: str) -> Any:
    if size == "full":
        return config
    last_token = table("roles")["vocabulary"]["tiny"] - 1
    too_high = sorted(token for token in special_tokens(config) if token > last_token)
    return _shrink(config, size, {token: last_token - i for i, token in enumerate(too_high)})


def parts(config: Any) -> Iterator[Any]:
    """The config and all those nested in it."""
    yield config
    for nested in _nested(config).values():
        yield from parts(nested)


def special_tokens(config: Any) -> set[int]:
    return {
        token
        for part in parts(config)
        for value in _token_settings(vars(part)).values()
        for token in (value if isinstance(value, list | tuple) else [value])
    }


def _token_settings(values: Mapping[str, Any]) -> Values:
    return {
        key: value
        for key, value in values.items()
        if key.endswith(("_token_id", "_token_index")) and isinstance(value, int | list | tuple)
    }


def _nested(config: Any) -> Values:
    return {k: v for k, v in vars(config).items() if isinstance(v, PreTrainedConfig)}


def _shrink(config: Any, size: str, new_tokens: Mapping[int, int]) -> Any:
    real = config.to_dict()
    family = row("families", config.model_type)
    changes = _fewer_layers(real) | family.get("shallow", {})
    if size == "tiny":
        changes |= _narrower(real | changes) | _renumbered(real, new_tokens)
        changes |= family.get("tiny", {})
        changes |= _same_gain(real, real | changes)
    changes |= {k: _shrink(v, size, new_tokens) for k, v in _nested(config).items()}
    # Defaults are left out, so that the config works out its derived values anew.
    return type(config)(**config_differences(config) | changes)


def config_differences(config: Any) -> Values:
    real = config.to_dict()
    default = type(config)().to_dict()
    return {k: v for k, v in real.items() if k not in default or default[k] != v}


def _fewer_layers(real: Values) -> Values:
    changes: Values = {}
    for key, count in sizes_of("layers", real).items():
        per_layer = {k: v for k, v in real.items() if isinstance(v, list) and len(v) == count}
        kept = _one_of_each_kind([[v[i] for v in per_layer.values()] for i in range(count)])
        changes[key] = len(kept)
        changes |= {k: [v[i] for i in kept] for k, v in per_layer.items()}
    return changes


def _one_of_each_kind(layers: list[list[Any]]) -> list[int]:
    firsts = [i for i, kind in enumerate(layers) if kind not in layers[:i]]
    others = [i for i in range(len(layers)) if i not in firsts]
    return sorted(firsts + others[: max(0, FEWEST_LAYERS - len(firsts))])


def _narrower(real: Values) -> Values:
    roles = table("roles")
    changes: Values = {}
    for role in roles.values():
        if "tiny" not in role:
            continue
        like = role.get("like")
        tied = {size_of(like, real): roles[like]["tiny"]} if like else {}
        for key in role["keys"]:
            if key in real:
                changes[key] = _resized(real[key], role["tiny"], tied)
    return {key: value for key, value in changes.items() if value != real[key]}


def _resized(value: Any, tiny: int, tied: Mapping[int, int]) -> Any:
    if isinstance(value, list):
        return [_resized(item, tiny, tied) for item in value]
    return tied.get(value, tiny) if type(value) is int and value > 1 else value


def _renumbered(real: Values, new: Mapping[int, int]) -> Values:
    return {
        key: new.get(value, value) if isinstance(value, int) else [new.get(v, v) for v in value]
        for key, value in _token_settings(real).items()
    }


def _same_gain(real: Values, tiny: Values) -> Values:
    """A fixed deviation of the weights would leave narrow layers with almost no effect."""
    real_width, tiny_width = size_of("width", real), size_of("width", tiny)
    lowest, highest = TINY_GAINS
    return {
        key: min(max(real[key] * real_width**0.5, lowest), highest) / tiny_width**0.5
        for key in INIT_KEYS
        if isinstance(real.get(key), float) and real_width != tiny_width
    }
