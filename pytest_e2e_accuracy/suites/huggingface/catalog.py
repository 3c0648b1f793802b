"""From a name to a transformers class and its real config."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from typing import Any

import transformers

from pytest_e2e_accuracy.suites.huggingface.tables import row, table
from pytest_e2e_accuracy.suites.workload import UnavailableModelError, UnknownModelError

DEFAULT_LENGTH = 128


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Any
    length: int
    """Tokens in a sample."""


def find(name: str) -> Architecture:
    entry = row("models", name)
    model_class = _model_class(entry.get("class", name))
    if model_class is None and entry:
        raise UnavailableModelError(f"transformers {transformers.__version__} has no {name}")
    if model_class is None:
        raise _unknown(name)
    family = row("families", model_class.config_class.model_type)
    values = family.get("config", {}) | entry.get("config", {})
    values |= dict.fromkeys(entry.get("unset", ()))
    length = entry.get("length", family.get("length", DEFAULT_LENGTH))
    return Architecture(model_class, model_class.config_class(**values), length)


def _model_class(name: str) -> Any:
    found = getattr(transformers, name, None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _unknown(name: str) -> UnknownModelError:
    classes = (n for n in dir(transformers) if "For" in n or n.endswith("Model"))
    nearest = difflib.get_close_matches(name, [*table("models"), *classes], n=1)
    hint = f"; did you mean {nearest[0]}?" if nearest else ""
    return UnknownModelError(f"no model is called {name!r}{hint}")
