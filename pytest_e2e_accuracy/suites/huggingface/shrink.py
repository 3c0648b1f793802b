"""Derives the `shallow` and `tiny` configs from the real one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_e2e_accuracy.suites.huggingface import configs
from pytest_e2e_accuracy.suites.huggingface.layers import fewer_layers
from pytest_e2e_accuracy.suites.huggingface.tables import Values, row, size_of, table, values_of

INIT_KEYS = ("initializer_range", "init_std")
TINY_PATCH, TINY_PATCHES_PER_SIDE = 6, 5
TINY_STAGED_IMAGE = 96
"""Five halvings leave 3 by 3: enough for batch norm to have statistics."""
# A config works these out from the number of layers, and rejects stale ones.
DERIVED_FROM_DEPTH = ("stage_names", "out_features", "out_indices")


def shrink(config: Any, size: str) -> Any:
    if size == "full":
        return config
    last_token = table("roles")["vocabulary"]["tiny"] - 1
    too_high = sorted(token for token in configs.special_tokens(config) if token > last_token)
    return _shrink(config, size, {token: last_token - i for i, token in enumerate(too_high)})


def _shrink(config: Any, size: str, new_tokens: Mapping[int, int]) -> Any:
    real = configs.settings(config)
    family = row("families", config.model_type)
    changes = fewer_layers(real) | family.get("shallow", {})
    if size == "tiny":
        changes |= _narrower(real | changes) | _renumbered(real, new_tokens)
        changes |= _smaller_image(real) | _even_rotary(real) | family.get("tiny", {})
        changes |= _unit_gain(real, real | changes)
    changes |= {k: _shrink(v, size, new_tokens) for k, v in configs.nested(config).items()}
    values = _chosen(config, real) | changes
    return type(config)(**{k: v for k, v in values.items() if k not in DERIVED_FROM_DEPTH})


def _chosen(config: Any, real: Values) -> Values:
    """Without the defaults, so that the new config works out its derived values anew."""
    try:
        default = configs.settings(type(config)())
    except (ValueError, TypeError):  # Some, such as an encoder-decoder pair, have no default.
        return real
    return {k: v for k, v in real.items() if k not in default or default[k] != v}


def _narrower(real: Values) -> Values:
    roles = table("roles")
    is_staged = _is_staged(real)
    changes: Values = {}
    for name, role in roles.items():
        if "tiny" not in role:
            continue
        like = role.get("like")
        tied = {size_of(like, real): roles[like]["tiny"]} if like else {}
        for key, value in values_of(name, real, int | list).items():
            if is_staged and isinstance(value, list) and "stages" in role:
                changes[key] = role["stages"][-len(value) :]
            else:
                changes[key] = _resized(value, role["tiny"], tied)
    if overrides := real.get("per_layer_config"):
        changes["per_layer_config"] = {k: v | _narrower(v) for k, v in overrides.items()}
    return {key: value for key, value in changes.items() if value != real[key]}


def _is_staged(real: Values) -> bool:
    return any(values_of(role, real, list) for role in ("stage_depths", "width"))


def _resized(value: Any, tiny: int, tied: Mapping[int, int]) -> Any:
    if isinstance(value, list):
        return [_resized(item, tiny, tied) for item in value]
    return tied.get(value, tiny) if type(value) is int and value > 1 else value


def _renumbered(real: Values, new: Mapping[int, int]) -> Values:
    return {
        key: new.get(value, value) if isinstance(value, int) else [new.get(v, v) for v in value]
        for key, value in configs.token_settings(real).items()
    }


def _smaller_image(real: Values) -> Values:
    if isinstance(real.get("image_size"), list) and _is_staged(real):
        return {"image_size": [TINY_STAGED_IMAGE] * 2}
    if not isinstance(real.get("image_size"), int):
        return {}
    if size_of("patch", real) and size_of("layers", real) and not _is_staged(real):
        return {"patch_size": TINY_PATCH, "image_size": TINY_PATCH * TINY_PATCHES_PER_SIDE}
    return {"image_size": TINY_STAGED_IMAGE}


def _even_rotary(real: Values) -> Values:
    """A head that is rotated only in part must still have whole pairs to rotate."""
    roles = table("roles")
    share = roles["rotary_size"]["tiny"] / roles["head_size"]["tiny"]
    changes: Values = {}
    for key, value in real.items():
        if key == "partial_rotary_factor" and value and value < 1:
            changes[key] = share
        elif isinstance(value, dict) and "model_type" not in value and (new := _even_rotary(value)):
            changes[key] = value | new
    return changes


def _unit_gain(real: Values, tiny: Values) -> Values:
    """With less, a fault in one branch drowns in rounding; with more, softmax saturates."""
    real_width, tiny_width = size_of("width", real), size_of("width", tiny)
    return {
        key: tiny_width**-0.5
        for key in INIT_KEYS
        if isinstance(real.get(key), float) and real_width != tiny_width
    }
