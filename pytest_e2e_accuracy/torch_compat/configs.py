"""The settings of Dynamo, AOTAutograd and Inductor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError, private

_SETTINGS_THAT_USE_THE_CARD = (
    "freezing",
    "cpp_wrapper",
    "fx_wrapper",
    "max_autotune",
    "max_autotune_gemm",
    "benchmark_fusion",
    "triton.cudagraphs",
    "triton.autotune_at_compile_time",
)


def inductor_settings() -> dict[str, Any]:
    return torch._inductor.config.get_config_copy()


def patch_inductor(settings: Mapping[str, Any]) -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = torch._inductor.config.patch(dict(settings))
    return patch


def patch_known(config: Any, settings: Mapping[str, Any]) -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = config.patch(
        {name: value for name, value in settings.items() if hasattr(config, name)}
    )
    return patch


def has_setting(name: str) -> bool:
    """`name` is from `torch` down, as in `_dynamo.config.specialize_float`."""
    module, _, setting = name.rpartition(".")
    try:
        private(f"torch.{module}:{setting}")
    except MovedApiError:
        return False
    return True


def set_compile_threads(count: int) -> None:
    torch._inductor.config.compile_threads = count


def needs_only_shapes(backend: Callable[..., Any]) -> bool:
    """Whether it compiles without reading a weight, keeping its address or timing large tensors."""
    if backend not in map(torch._dynamo.lookup_backend, ("inductor", "aot_eager", "eager")):
        return False
    settings = inductor_settings()
    return not any(settings.get(name) for name in _SETTINGS_THAT_USE_THE_CARD)


def backward_with_forward() -> AbstractContextManager[Any]:
    """Compile backward at once, and not when it first runs, with every activation on the card."""
    return patch_known(torch._functorch.config, {"force_non_lazy_backward_lowering": True})


def side_effects_in_checkpoints() -> AbstractContextManager[Any]:
    """Let a checkpointed block change Python state, once. Otherwise Dynamo leaves it to eager."""
    return patch_known(
        torch._dynamo.config, {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}
    )


def allow_a_graph_for_each(blocks: int) -> None:
    """Blocks of one class share Dynamo's limit on recompiling. For a rank: it is not undone."""
    config = torch._dynamo.config
    for name in ("recompile_limit", "accumulated_recompile_limit"):
        setattr(config, name, max(private(f"torch._dynamo.config:{name}"), 8 * blocks))


def unrelated_sizes() -> AbstractContextManager[Any]:
    """Dynamo would otherwise take sizes that happen to be equal for one size."""
    return patch_known(private("torch.fx.experimental._config"), {"use_duck_shape": False})
