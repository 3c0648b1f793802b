"""What users have already given to `torch.compile`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from pytest_e2e_accuracy.attribution import runs_their_code

COMPILED_CALL = "_compiled_call_impl"
"""The attribute that `Module.compile()` sets."""


def uncompiled(value: Any) -> Any:
    """What was compiled; anything else as it is."""
    while True:
        if isinstance(value, torch._dynamo.OptimizedModule):
            value = value._orig_mod
        elif _is_wrapper(value):
            value = value._torchdynamo_orig_callable
        else:
            return value


def arguments_of(value: Any) -> dict[str, Any]:
    """Those that `torch.compile` got for it. Empty if it is not compiled."""
    function = getattr(value, "__func__", value)
    if isinstance(value, torch.nn.Module):
        function = getattr(value, COMPILED_CALL, None) or value.forward
        function = getattr(function, "__func__", function)
    if not _is_wrapper(function):
        return {}
    context = inspect.getclosurevars(function).nonlocals["self"]
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    arguments = {"dynamic": context._dynamic, "fullgraph": context.fullgraph}
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return {**arguments, "backend": "inductor", "options": dict(backend.config)}
    name = getattr(backend, "compiler_name", getattr(backend, "__name__", ""))
    if isinstance(backend, torch._TorchCompileWrapper):  # `torch._dynamo.optimize` has none.
        arguments, backend = arguments | backend.kwargs, backend.compiler_fn
    is_named = name in torch.compiler.list_backends(()) and backend is _registered(name)
    return {**arguments, "backend": name if is_named else backend}


@contextmanager
def ignored() -> Iterator[None]:
    """All runs eagerly, or a model that compiles its own parts would be held against itself.

    Operators such as `torch.cond` are spared: they need the tracing that they start. They name a
    backend for it, unlike `create_block_mask`, which would get Inductor.
    """
    real = torch.compile

    @runs_their_code
    def compile_for_torch(*args: Any, **kwargs: Any) -> Any:
        compiled = real(*args, **kwargs)
        is_torchs = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
        is_spared = is_torchs and "backend" in kwargs
        return torch.compiler.set_stance("default")(compiled) if is_spared else compiled

    eagerly = torch.compiler.set_stance("force_eager")
    with eagerly, mock.patch.object(torch, "compile", compile_for_torch):
        yield


def _registered(name: str) -> Any:
    return torch._dynamo.lookup_backend(name)


def _is_wrapper(value: Any) -> bool:
    """By its code, since `functools.wraps` copies its attributes to other functions."""
    is_named_so = inspect.isfunction(value) and value.__code__.co_name == "compile_wrapper"
    return is_named_so and hasattr(value, "_torchdynamo_orig_callable")
