"""Turns the names of backends, imports and Inductor settings into the things themselves."""

from __future__ import annotations

import ast
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pytest_e2e_accuracy.errors import InputError, did_you_mean
from pytest_e2e_accuracy.torch_compat import configs, dynamo

Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]


def telling(backend: Backend, on_run: Callable[[Sequence[Any]], None]) -> Backend:
    """The same backend, which tells the arguments each time that one of its graphs runs."""

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compiled = backend(graph, inputs)

        def run(*args: Any) -> Any:
            on_run(args)
            return compiled(*args)

        return run

    return compile_graph


def import_modules(names: Iterable[str]) -> None:
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise InputError(f"cannot import {name!r}: {type(error).__name__}: {error}") from error


def resolve_backend(name: str) -> Backend:
    if ":" not in name:
        known = torch.compiler.list_backends(exclude_tags=())
        if name not in known:
            raise InputError(f"unknown backend {name!r}{did_you_mean(name, known)}")
        return dynamo.registered_backend(name)
    try:
        backend: Backend = pkgutil.resolve_name(name)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"cannot load the backend {name!r}: {cause}") from error
    if not callable(backend):
        raise InputError(f"the backend {name!r} is not callable")
    return backend


def parse_options(options: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` pairs as Inductor settings."""
    settings = {}
    for option in options:
        key, equals, text = (part.strip() for part in option.partition("="))
        if not equals:
            raise InputError(f"the Inductor setting {option!r} is not of the form KEY=VALUE")
        known = configs.inductor_settings()
        if key not in known:
            raise InputError(f"unknown Inductor setting {key!r}{did_you_mean(key, known)}")
        settings[key] = _parse_value(key, text, known[key])
    return settings


def _parse_value(key: str, text: str, current: object) -> object:
    if isinstance(current, str):
        return text
    try:
        value = ast.literal_eval(text.capitalize() if text.isalpha() else text)
    except (ValueError, SyntaxError):
        value = text
    # Any text is true, so `off` would otherwise turn a switch on.
    if isinstance(current, int | float) and not isinstance(value, int | float | None):
        wanted = "True or False" if isinstance(current, bool) else "a number"
        raise InputError(f"the Inductor setting {key!r} takes {wanted}, not {text!r}")
    return value
