"""Reads transformers' configs, whatever their family."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from pytest_e2e_accuracy.suites.huggingface.tables import Values


def nested(config: Any) -> Values:
    return {k: v for k, v in vars(config).items() if isinstance(v, PreTrainedConfig)}


def parts(config: Any) -> Iterator[Any]:
    """The config and all those nested in it."""
    yield config
    for part in nested(config).values():
        yield from parts(part)


def settings(config: Any) -> Values:
    """The config's own values, with lists for tuples and numbers for the layers' names."""
    values: Values = {
        k: list(v) if isinstance(v, tuple) else v for k, v in config.to_dict().items()
    }
    if values.get("per_layer_config"):
        values["per_layer_config"] = {int(k): v for k, v in values["per_layer_config"].items()}
    return values


def first_setting(config: Any, key: str, default: Any = None) -> Any:
    """The value in the outermost config that has one."""
    found = (vars(part).get(key) for part in parts(config))
    return next((value for value in found if value is not None), default)


def token_settings(values: Values) -> Values:
    return {
        key: value
        for key, value in values.items()
        if key.endswith(("_token_id", "_token_index")) and isinstance(value, int | list | tuple)
    }


def special_tokens(config: Any) -> set[int]:
    return {
        token
        for part in parts(config)
        for value in token_settings(vars(part)).values()
        for token in ([value] if isinstance(value, int) else value)
    }
