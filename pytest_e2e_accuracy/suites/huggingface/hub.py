"""Configs and weights from the Hugging Face hub or a local folder. Remote code is never run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from huggingface_hub import errors

from pytest_e2e_accuracy.suites.workload import UnknownModelError


def is_location(name: str) -> bool:
    """A hub id needs its owner, so that a mistyped class name never goes to the network."""
    return "/" in name or os.path.isdir(name)


def load_config(name: str) -> Any:
    location = os.path.expanduser(name)
    if os.path.isdir(location) and not os.path.isfile(os.path.join(location, "config.json")):
        raise UnknownModelError(f"the folder {name} has no config.json")
    if not os.path.isdir(location) and (location.startswith((".", "/")) or name.count("/") > 1):
        raise UnknownModelError(f"there is no folder {name}")
    with _explained(name):
        values, _ = transformers.PreTrainedConfig.get_config_dict(location)
    if (model_type := values.get("model_type")) not in transformers.CONFIG_MAPPING:
        cause = (
            "needs code from its repository, which is never run"
            if "auto_map" in values
            else f"has the model_type {model_type!r}, unknown to transformers "
            + transformers.__version__
        )
        raise UnknownModelError(f"{name} {cause}")
    # A quantised model has no float64 twin, and the check chooses the dtype.
    for key in ("quantization_config", "auto_map", "dtype", "torch_dtype"):
        values.pop(key, None)
    # Either could name a kernel on the hub, which is remote code too.
    values = {k: v for k, v in values.items() if not k.endswith("_implementation")}
    return transformers.CONFIG_MAPPING[model_type].from_dict(values)


def load_weights(name: str, model_class: Any, config: Any) -> Any:
    with _explained(name):
        return model_class.from_pretrained(
            os.path.expanduser(name), config=config, dtype=torch.float32, trust_remote_code=False
        )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnknownModelError(f"cannot load {name}: {_cause(error)}") from error


def _cause(error: OSError) -> str:
    match error.__cause__:
        case errors.GatedRepoError():
            return "it is gated; ask for access on its page and set HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "it is no folder, and the hub has no such model (a private one needs HF_TOKEN)"
        case errors.LocalEntryNotFoundError():
            return "it is no folder, it is not in the local cache, and the hub did not serve it"
    return str(error)
