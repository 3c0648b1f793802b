"""Dynamo: its state, and the graphs that it captures."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import fx

from pytest_e2e_accuracy.torch_compat import configs
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError, private

CHECKPOINT = "tag_activation_checkpoint"
"""The operator that stands for a checkpointed region in Dynamo's graphs."""
FLEX_ATTENTION = "flex_attention"
"""The operator's name, in those graphs and in eager mode."""
_COUNTERS = "torch._dynamo.utils:counters"
_STACKS = ("nn_module_stack", "fwd_nn_module_stack")
SizeOf = Callable[[Iterable[Any]], tuple[int, ...]]


def registered_backend(name: str) -> Callable[..., Any]:
    backend: Callable[..., Any] = torch._dynamo.lookup_backend(name)
    return backend


def reset_compiler() -> None:
    torch._dynamo.reset()
    with suppress(MovedApiError):
        private(_COUNTERS).clear()


@contextmanager
def fresh_compiler() -> Iterator[None]:
    """Compile from nothing, and never fall back to eager on an error."""
    own = {"suppress_errors": False, "use_numpy_random_stream": True}
    settings = {f"{configs.DYNAMO}.{key}": value for key, value in own.items()}
    reset_compiler()
    try:
        with configs.patch(settings | configs.NO_GRAPH_CACHES):
            yield
    finally:
        torch._dynamo.reset()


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
        **({"cache_hits": hits} if (hits := counters["inductor"]["fxgraph_cache_hit"]) else {}),
    }


def refusals() -> tuple[str, ...]:
    """Why it skipped frames, then why it broke graphs. Each is a title and its explanation."""
    try:
        counters = private(_COUNTERS)
    except MovedApiError:
        return ()
    kinds = (counters[kind].most_common() for kind in ("unimplemented", "graph_break"))
    heads = (str(text).splitlines()[:2] for kind in kinds for text, _ in kind)
    joined = (": ".join(line.strip().removeprefix("Explanation: ") for line in h) for h in heads)
    return tuple(dict.fromkeys(joined))


def is_swallowed_failure(refusal: str) -> bool:
    return refusal.startswith("Backend compiler") or "recompile limit" in refusal.lower()


def used_aot_autograd() -> bool:
    return bool(torch._dynamo.utils.counters["aot_autograd"]["total"])


def is_tracing() -> bool:
    """Under DDP, Dynamo calls each compiled piece with fake tensors to learn its strides."""
    try:
        return private("torch._guards:TracingContext").try_get() is not None
    except MovedApiError:
        return False


def example_size(size: Iterable[Any]) -> tuple[int, ...]:
    """A traced size as it was in the example, without adding a guard."""
    return tuple(n if isinstance(n, int) else n.node.hint or 0 for n in size)


def size_reader(graph: fx.Graph, key: str = "example_value") -> Callable[[Sequence[Any]], SizeOf]:
    """From the arguments of one call of a graph, to what its traced sizes then are."""
    examples = [node.meta.get(key) for node in graph.find_nodes(op="placeholder")]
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


def mark_dynamic(tensor: torch.Tensor, axis: int) -> None:
    private("torch._dynamo:maybe_mark_dynamic")(tensor, axis)


def marks_of(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes by which `mark_dynamic` and its kin tell Dynamo of a tensor."""
    return {name: value for name, value in vars(tensor).items() if name.startswith("_dynamo")}


def module_ids(node: fx.Node) -> list[int]:
    """The `id` of each module that was running when the node was traced, outermost first."""
    stack = next((node.meta[name] for name in _STACKS if node.meta.get(name)), ())
    keys = (str(key).partition("@")[0] for key in stack)
    return [int(key) for key in keys if key.isdigit()]


def label_with_own_frame(graph: fx.GraphModule) -> None:
    """After a graph break a submodule's `forward` is a frame of its own, and gets no label."""
    try:
        frame = private("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")()
    except MovedApiError:  # Then such lines count as the model's own.
        return
    owner = frame.f_locals.get("self")
    if isinstance(owner, torch.nn.Module) and not isinstance(owner, fx.GraphModule):
        for node in graph.graph.nodes:
            if node.op.startswith("call") and not module_ids(node):
                node.meta["nn_module_stack"] = {str(id(owner)): ("L['self']", type(owner))}


def source_operator(node: fx.Node) -> str:
    """The operator that the node was decomposed from."""
    operator = node.meta.get("original_aten") or node.target
    return str(getattr(operator, "overloadpacket", getattr(operator, "__name__", operator)))


def is_ddp_piece(graph: torch.fx.GraphModule) -> bool:
    reason = getattr(getattr(graph, "compile_subgraph_reason", None), "reason", "")
    return "DDPOptimizer" in reason


def ready_dynamo_for_ddp(bucket_bytes: int) -> None:
    """For a rank's process: it is not undone."""
    # Dynamo refuses buckets that are smaller than DDP's first.
    name = "_DEFAULT_FIRST_BUCKET_BYTES"
    setattr(torch.distributed, name, min(bucket_bytes, private(f"torch.distributed:{name}")))
    # Only under DDP does it trace with an `OperatorMode` still on, which changes what it traces.
    compile_frame = private("torch._dynamo.convert_frame:_compile")
    without_modes = private("torch.utils._python_dispatch:_disable_current_modes")
    torch._dynamo.convert_frame._compile = without_modes()(inspect.unwrap(compile_frame))
