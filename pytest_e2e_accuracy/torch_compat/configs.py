"""The settings of Dynamo, AOTAutograd and Inductor, each by its full name from `torch` down."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError, private

DYNAMO, FUNCTORCH = "torch._dynamo.config", "torch._functorch.config"
INDUCTOR = "torch._inductor.config"
NO_GRAPH_CACHES = {
    f"{DYNAMO}.automatic_dynamic_local_pgo": False,
    f"{FUNCTORCH}.enable_autograd_cache": False,
    f"{FUNCTORCH}.enable_remote_autograd_cache": False,
    f"{INDUCTOR}.fx_graph_cache": False,
    f"{INDUCTOR}.fx_graph_remote_cache": False,
}
"""Their keys miss what users change."""
GRAPH_CACHES = {f"{FUNCTORCH}.enable_autograd_cache": True, f"{INDUCTOR}.fx_graph_cache": True}
BACKWARD_WITH_FORWARD = {f"{FUNCTORCH}.force_non_lazy_backward_lowering": True}
"""Compile backward at once, and not when it first runs, with every activation on the card."""
SIDE_EFFECTS_IN_CHECKPOINTS = {f"{DYNAMO}.skip_fwd_side_effects_in_bwd_under_checkpoint": True}
"""Let a checkpointed block change Python state, once. Otherwise Dynamo leaves it to eager."""
UNRELATED_SIZES = {"torch.fx.experimental._config.use_duck_shape": False}
"""Dynamo would otherwise take sizes that happen to be equal for one size."""
_FULL_NAME = re.compile(r"(torch(?:\.\w+)*?\._?config)\.(.+)")
_USE_THE_CARD = (
    "freezing",
    "cpp_wrapper",
    "fx_wrapper",
    "max_autotune",
    "max_autotune_gemm",
    "benchmark_fusion",
    "triton.cudagraphs",
    "triton.autotune_at_compile_time",
)


def of_inductor(key: str) -> str:
    return f"{INDUCTOR}.{key}"


def full_name(key: str) -> str:
    """Inductor's may be given without their module."""
    return key if key.startswith("torch.") else of_inductor(key)


def split(name: str) -> tuple[str, str]:
    """The module and the key. Both are empty for what is not a full name."""
    parts = _FULL_NAME.fullmatch(name)
    return (parts[1], parts[2]) if parts else ("", "")


def current_settings(*names: str) -> dict[str, Any]:
    """Of the three usual modules, and of those that `names` are in."""
    settings: dict[str, Any] = {}
    for module in {DYNAMO, FUNCTORCH, INDUCTOR, *(split(name)[0] for name in names)} - {""}:
        with suppress(MovedApiError):
            values = private(f"{module}:get_config_copy")()
            settings |= {f"{module}.{key}": value for key, value in values.items()}
    return settings


@contextmanager
def patch(settings: Mapping[str, Any]) -> Iterator[None]:
    """Leaves out what this torch lacks. A user's settings have been checked before."""
    with ExitStack() as stack:
        for name, value in settings.items():
            module, key = split(name)
            if hasattr(config := private(module), key):
                stack.enter_context(config.patch({key: value}))
        yield


def settings_of_mode(mode: str | None) -> dict[str, Any]:
    """By Inductor's own keys."""
    try:
        return dict(private("torch._inductor:list_mode_options")(mode or "default"))
    except RuntimeError as error:
        raise InputError(str(error)) from None


def set_compile_threads(count: int) -> None:
    torch._inductor.config.compile_threads = count


def inductor_has_on(key: str) -> bool:
    return bool(getattr(private(INDUCTOR), key, False))


def needs_only_shapes(backend: object) -> bool:
    """Whether it compiles without reading a weight, keeping its address or timing large tensors."""
    uses_the_card = any(map(inductor_has_on, _USE_THE_CARD))
    return backend in ("inductor", "aot_eager", "eager") and not uses_the_card


def a_graph_for_each(blocks: int) -> dict[str, int]:
    """Blocks of one class share Dynamo's limit on recompiling."""
    limits = ("recompile_limit", "accumulated_recompile_limit")
    return {f"{DYNAMO}.{key}": max(private(f"{DYNAMO}:{key}"), 8 * blocks) for key in limits}
