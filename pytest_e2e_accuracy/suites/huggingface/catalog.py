"""From a name to a transformers class and its real config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import transformers

from pytest_e2e_accuracy.errors import did_you_mean
from pytest_e2e_accuracy.suites.huggingface import configs, hub
from pytest_e2e_accuracy.suites.huggingface.tables import Values, row, size_of, table
from pytest_e2e_accuracy.suites.listed import shipped_names
from pytest_e2e_accuracy.suites.workload import UnavailableModelError, UnknownModelError

DEFAULT_LENGTH = 128


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Any
    length: int
    """Tokens in a sample."""


def find(name: str, *, published: bool = False) -> Architecture:
    """With `published`, a hub id gets the hub's config even if models.toml has it."""
    entry = row("models", name)
    model_class = _model_class(entry.get("class", name))
    is_known = bool(entry or model_class)
    if hub.is_location(name) and (published or not is_known):
        return _from_location(name)
    if not is_known:
        raise _unknown(name)
    if published:
        raise UnknownModelError(f"{name} has no weights: --e2e-pretrained needs a hub id or folder")
    if model_class is None:
        raise _unavailable(name)
    family = row("families", model_class.config_class.model_type)
    config = model_class.config_class(**_given(family) | _given(entry))
    return Architecture(model_class, config, entry.get("length", _length(config)))


def _given(entry: Values) -> Values:
    return {**entry.get("config", {}), **dict.fromkeys(entry.get("unset", ()))}


def _from_location(name: str) -> Architecture:
    config = hub.load_config(name)
    named = (_model_class(class_name) for class_name in config.architectures or ())
    model_class = next(filter(None, named), None) or transformers.MODEL_MAPPING[type(config)]
    return Architecture(model_class, config, _length(config))


def _length(config: Any) -> int:
    length: int = row("families", config.model_type).get("length", DEFAULT_LENGTH)
    return min(length, size_of("positions", configs.settings(config.get_text_config()), length))


def _model_class(name: str) -> Any:
    found = getattr(transformers, name, None)
    if getattr(found, "is_dummy", False):
        needs = ", ".join(found._backends)  # type: ignore[union-attr]
        raise UnavailableModelError(f"{name} needs libraries that are not installed: {needs}")
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _unavailable(name: str) -> UnavailableModelError:
    return UnavailableModelError(f"transformers {transformers.__version__} has no {name}")


def _unknown(name: str) -> Exception:
    if name in shipped_names("huggingface_all"):
        return _unavailable(name)
    classes = (n for n in dir(transformers) if "For" in n or n.endswith("Model"))
    hint = did_you_mean(name, [*table("models"), *classes])
    return UnknownModelError(f"no model is called {name!r}{hint}")
