"""The check's use of torch's private modules, so that an upgrade touches one place."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

_LAZY_IMPORTS = (
    "torch._inductor.compile_fx",
    "torch._inductor.codegen.cpp",
    "torch._inductor.codegen.triton",
    "torch._inductor.codegen.wrapper",
    "torch._inductor.scheduler",
    "torch._inductor.fx_passes.fuse_attention",
    "torch._dynamo.backends.debugging",
)


class OperatorMode(TorchDispatchMode):
    """Sees each operator that really runs, and leaves compilation as it would be without it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        return self.call(func, args, kwargs or {})

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@functools.cache
def operator_name(operator: Any) -> str:
    """The name without namespace or overload."""
    return str(operator._schema.name).partition("::")[2]


@functools.cache
def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def named_arguments(
    operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def map_arguments(function: Callable[[Any], Any], args: Iterable[Any]) -> tuple[Any, ...]:
    """An operator's arguments nest no deeper than one list."""
    return tuple(
        [function(item) for item in arg] if isinstance(arg, list | tuple) else function(arg)
        for arg in args
    )


@contextmanager
def unfused_attention() -> Iterator[None]:
    """Attention as separate operators in the inputs' own dtype."""
    previous = torch._C._get_math_sdp_allow_fp16_bf16_reduction()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(previous)


def warm_up(compile_for_cpu: bool) -> None:
    """Do once, in a fork server, what each first compilation would do. Touches no card."""
    for name in _LAZY_IMPORTS:
        with suppress(ImportError):
            importlib.import_module(name)
    torch.compiler.list_backends()
    if compile_for_cpu:
        from torch._inductor.cpu_vec_isa import pick_vec_isa

        pick_vec_isa()


def registered_backend(name: str) -> Callable[..., Any]:
    backend: Callable[..., Any] = torch._dynamo.lookup_backend(name)
    return backend


def inductor_settings() -> dict[str, Any]:
    return torch._inductor.config.get_config_copy()


def patch_inductor(settings: Mapping[str, Any]) -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = torch._inductor.config.patch(dict(settings))
    return patch


def set_compile_threads(count: int) -> None:
    torch._inductor.config.compile_threads = count


def reset_compiler() -> None:
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


@contextmanager
def fresh_compiler() -> Iterator[None]:
    """Compile from nothing: no graph cache, whose keys miss what users change, and no fallback."""
    reset_compiler()
    with ExitStack() as stack:
        stack.callback(torch._dynamo.reset)
        for config, settings in (
            (
                torch._dynamo.config,
                {
                    "suppress_errors": False,
                    "use_numpy_random_stream": True,
                    "automatic_dynamic_local_pgo": False,
                },
            ),
            (torch._inductor.config, {"fx_graph_cache": False, "fx_graph_remote_cache": False}),
            (
                torch._functorch.config,
                {"enable_autograd_cache": False, "enable_remote_autograd_cache": False},
            ),
        ):
            stack.enter_context(
                config.patch({k: v for k, v in settings.items() if hasattr(config, k)})
            )
        yield


def compilation_counts() -> dict[str, int]:
    counters = torch._dynamo.utils.counters
    return {
        "graph_breaks": sum(counters["graph_break"].values()),
        "fallbacks_to_eager": counters["frames"]["total"] - counters["frames"]["ok"],
        "calls_captured": counters["stats"]["calls_captured"],
        "fuse_attention": counters["inductor"]["fuse_attention"],
    }


@contextmanager
def watch_generated_code(on_code: Callable[[str], None]) -> Iterator[None]:
    from torch._inductor.graph import GraphLowering

    with mock.patch.object(GraphLowering, "save_output_code", on_code, create=True):
        yield


@contextmanager
def watch_inductor_draws(on_graph: Callable[[torch.fx.Graph], None]) -> Iterator[None]:
    """Show each graph once Inductor has put in its own random operators."""
    from torch._inductor.fx_passes import joint_graph

    replace_random = getattr(joint_graph, "replace_random_passes", None)
    if replace_random is None:  # Then no draw is replayed, and dropout gets a vanishing rate.
        yield
        return

    def replace_and_show(module: torch.fx.GraphModule) -> Any:
        count = replace_random(module)
        on_graph(module.graph)
        return count

    with mock.patch.object(joint_graph, "replace_random_passes", replace_and_show):
        yield


def is_inductor_draw(node: torch.fx.Node) -> bool:
    return str(node.target) == "prims.inductor_random.default"


def inductor_random(size: tuple[int, ...], seed: torch.Tensor, distribution: str) -> torch.Tensor:
    """Gives the numbers that Inductor's kernels draw only once it is compiled by Inductor."""
    from torch._inductor import inductor_prims

    numbers: torch.Tensor = inductor_prims.random(list(size), seed, distribution)
    return numbers


def compile_with_inductor(function: Callable[..., Any], *examples: torch.Tensor) -> Any:
    from torch._inductor.compile_fx import compile_fx
    from torch.fx.experimental.proxy_tensor import make_fx

    return compile_fx(make_fx(function, tracing_mode="fake")(*examples), list(examples))


def example_size(size: Any) -> tuple[int, ...]:
    """A traced size as it was in the example, without adding a guard."""
    return tuple(n if isinstance(n, int) else n.node.hint or 0 for n in size)
