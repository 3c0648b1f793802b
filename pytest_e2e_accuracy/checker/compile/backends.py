"""Turns the names of backends and imports into the things themselves."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.errors import InputError, did_you_mean
from pytest_e2e_accuracy.torch_compat import dynamo

Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]


@runs_their_code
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


def resolve_backend(name: str | Backend) -> Backend:
    if callable(name):
        return name
    if not isinstance(name, str):
        raise InputError(f"the backend must be a name or a callable, not {name!r}")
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
