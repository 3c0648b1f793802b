"""The check's use of torch's private modules, so that an upgrade touches one place."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

_KEEPERS_OF_RANDOM_STATE = ("run_and_save_rng_state", "graphsafe_run_with_rng_state")
_COUNTERS = "torch._dynamo.utils:counters"
_RANDOM = "torch._inductor.inductor_prims:random"
_COMPILE = "torch._inductor.compile_fx:compile_fx"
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
SizeOf = Callable[[Iterable[Any]], tuple[int, ...]]


class MovedApiError(Exception):
    """This torch lacks a private name. Only the feature that needs it stops."""


def private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise MovedApiError(
            f"torch {torch.__version__} has no {name.replace(':', '.')}, which this case needs"
        ) from error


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
        if isinstance(func, torch._ops.OpOverload):
            return self.call(func, args, kwargs or {})
        # A draw that checkpointing is to repeat in backward is wrapped, with its operator first.
        if func.__name__ in _KEEPERS_OF_RANDOM_STATE:
            result = func(*args, **(kwargs or {}))
            drawn = result[1] if func.__name__ == "run_and_save_rng_state" else result
            self.saw(args[0], args[1:], kwargs or {}, drawn)
            return result
        return func(*args, **(kwargs or {}))

    def saw(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        """An operator that ran out of reach of `call`."""

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@functools.cache
def operator_name(operator: Any) -> str:
    """The name without namespace or overload."""
    return str(operator._schema.name).partition("::")[2]


@functools.cache
def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def written_arguments(
    operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[Any]:
    named = named_arguments(operator, args, kwargs) if is_mutating(operator) else {}
    for argument in operator._schema.arguments if named else ():
        if argument.is_write and (value := named.get(argument.name)) is not None:
            yield from value if isinstance(value, list | tuple) else [value]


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
    previous = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(previous)


def registered_backend(name: str) -> Callable[..., Any]:
    backend: Callable[..., Any] = torch._dynamo.lookup_backend(name)
    return backend


def inductor_settings() -> dict[str, Any]:
    return torch._inductor.config.get_config_copy()


def patch_inductor(settings: Mapping[str, Any]) -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = torch._inductor.config.patch(dict(settings))
    return patch


def needs_only_shapes(backend: Callable[..., Any]) -> bool:
    """Whether it compiles without reading a weight, keeping its address or timing large tensors."""
    if backend not in map(registered_backend, ("inductor", "aot_eager", "eager")):
        return False
    settings = inductor_settings()
    return not any(settings.get(name) for name in _SETTINGS_THAT_USE_THE_CARD)


def backward_with_forward() -> AbstractContextManager[Any]:
    """Compile backward at once, and not when it first runs, with every activation on the card."""
    return patch_known(torch._functorch.config, {"force_non_lazy_backward_lowering": True})


def hollow(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor whose storage has a size and no memory, so that any read fails."""
    storage = private("torch._C:_construct_storage_from_data_pointer")(0, device, like.nbytes)
    tensor = torch.empty(0, dtype=like.dtype, device=device)
    tensor.set_(storage, 0, like.shape, like.stride())
    with suppress(MovedApiError):  # CUDA builds can raise an error where others crash.
        forbid = private("torch._C:_set_storage_data_ptr_access_error_msg")
        forbid(storage._cdata, "a weight was read while it was off the card")
    return tensor


def drop_workspaces(device: torch.device) -> None:
    """cuBLAS keeps one for good, cut from a cached block of any size, which it then pins."""
    if device.type == "cuda":
        with suppress(MovedApiError):
            private("torch._C:_cuda_clearCublasWorkspaces")()


def set_compile_threads(count: int) -> None:
    torch._inductor.config.compile_threads = count


def reset_compiler() -> None:
    torch._dynamo.reset()
    with suppress(MovedApiError):
        private(_COUNTERS).clear()


@contextmanager
def fresh_compiler() -> Iterator[None]:
    """Compile from nothing: no graph cache, whose keys miss what users change, and no fallback."""
    reset_compiler()
    with ExitStack() as stack:
        stack.callback(torch._dynamo.reset)
        dynamo = {"suppress_errors": False, "use_numpy_random_stream": True}
        caches = {
            torch._dynamo.config: ("automatic_dynamic_local_pgo",),
            torch._inductor.config: ("fx_graph_cache", "fx_graph_remote_cache"),
            torch._functorch.config: ("enable_autograd_cache", "enable_remote_autograd_cache"),
        }
        stack.enter_context(patch_known(torch._dynamo.config, dynamo))
        for config, names in caches.items():
            stack.enter_context(patch_known(config, dict.fromkeys(names, False)))
        yield


def patch_known(config: Any, settings: Mapping[str, Any]) -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = config.patch(
        {name: value for name, value in settings.items() if hasattr(config, name)}
    )
    return patch


def compilation_counts() -> dict[str, int]:
    try:
        counters = private(_COUNTERS)
    except MovedApiError:  # They are only reported.
        return {}
    return {
        "graph_breaks": sum(counters["graph_break"].values()),
        "fallbacks_to_eager": counters["frames"]["total"] - counters["frames"]["ok"],
        "calls_captured": counters["stats"]["calls_captured"],
        "fuse_attention": counters["inductor"]["fuse_attention"],
    }


@contextmanager
def watch_generated_code(on_code: Callable[[str], None]) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(MovedApiError):  # Then no code is kept as evidence.
            lowering = private("torch._inductor.graph:GraphLowering")
            stack.enter_context(
                mock.patch.object(lowering, "save_output_code", on_code, create=True)
            )
        yield


@contextmanager
def watch_inductor_draws(on_graph: Callable[[torch.fx.Graph], None]) -> Iterator[None]:
    """Show each graph once Inductor has put in its own random operators."""
    try:
        joint_graph = private("torch._inductor.fx_passes.joint_graph")
        replace_random = private(f"{joint_graph.__name__}:replace_random_passes")
        private(_RANDOM), private(_COMPILE)
    except MovedApiError:  # Then no draw is replayed, and dropout gets a vanishing rate.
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
    numbers: torch.Tensor = private(_RANDOM)(list(size), seed, distribution)
    return numbers


def compile_with_inductor(function: Callable[..., Any], *examples: torch.Tensor) -> Any:
    from torch.fx.experimental.proxy_tensor import make_fx

    return private(_COMPILE)(make_fx(function, tracing_mode="fake")(*examples), list(examples))


def example_size(size: Iterable[Any]) -> tuple[int, ...]:
    """A traced size as it was in the example, without adding a guard."""
    return tuple(n if isinstance(n, int) else n.node.hint or 0 for n in size)


def size_reader(graph: torch.fx.Graph) -> Callable[[Sequence[Any]], SizeOf]:
    """From the arguments of one call of a graph, to what its traced sizes then are."""
    examples = [node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")]
    traced = [_sizes(example) for example in examples]

    def read(args: Sequence[Any]) -> SizeOf:
        values = {
            symbolic.node.expr: real
            for sizes, arg in zip(traced, args, strict=False)
            for symbolic, real in zip(sizes, _sizes(arg), strict=False)
            if isinstance(symbolic, torch.SymInt) and not symbolic.node.expr.is_number
        }

        def evaluate(size: Any) -> int:
            try:
                return int(size if isinstance(size, int) else size.node.expr.xreplace(values))
            except TypeError:  # It depends on data.
                return example_size([size])[0]

        return lambda sizes: tuple(map(evaluate, sizes))

    return read


def has_symbolic_input(graph: torch.fx.Graph) -> bool:
    examples = (node.meta.get("example_value") for node in graph.find_nodes(op="placeholder"))
    sizes = (size for example in examples for size in _sizes(example))
    return any(isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in sizes)


def _sizes(value: object) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return () if value.is_nested else tuple(value.shape)
    return (value,) if isinstance(value, int | torch.SymInt) else ()


def is_tracing() -> bool:
    """Under DDP, Dynamo calls each compiled piece with fake tensors to learn its strides."""
    try:
        return private("torch._guards:TracingContext").try_get() is not None
    except MovedApiError:
        return False


def is_ddp_piece(graph: torch.fx.GraphModule) -> bool:
    reason = getattr(getattr(graph, "compile_subgraph_reason", None), "reason", "")
    return "DDPOptimizer" in reason
