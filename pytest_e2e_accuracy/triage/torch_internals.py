"""Triage's use of torch's private modules. `kernels.buffers` reads Inductor's IR."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

_STACKS = ("nn_module_stack", "fwd_nn_module_stack")


def unobserved() -> AbstractContextManager[Any]:
    """Hides our own operators from the check's record of the compiled run."""
    return _disable_current_modes()


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map(function, tree)


def module_ids(node: fx.Node) -> list[int]:
    """The `id` of each module that was running when the node was traced, outermost first."""
    stack = next((node.meta[name] for name in _STACKS if node.meta.get(name)), ())
    keys = (str(key).partition("@")[0] for key in stack)
    return [int(key) for key in keys if key.isdigit()]


def label_with_own_frame(graph: fx.GraphModule) -> None:
    """After a graph break a submodule's `forward` is a frame of its own, and gets no label."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    owner = InstructionTranslator.current_tx().f_locals.get("self")
    if isinstance(owner, torch.nn.Module) and not isinstance(owner, fx.GraphModule):
        for node in graph.graph.nodes:
            if node.op.startswith("call") and not module_ids(node):
                node.meta["nn_module_stack"] = {str(id(owner)): ("L['self']", type(owner))}


def source_operator(node: fx.Node) -> str:
    """The operator that the node was decomposed from."""
    operator = node.meta.get("original_aten") or node.target
    return str(getattr(operator, "overloadpacket", getattr(operator, "__name__", operator)))


def mark_dynamic(tensor: torch.Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def used_aot_autograd() -> bool:
    return bool(torch._dynamo.utils.counters["aot_autograd"]["total"])


@contextmanager
def watch_generated_modules(
    on_module: Callable[[Any, Any], None],
    on_node: Callable[[Any, fx.Node, Any], None] = lambda lowering, node, result: None,
) -> Iterator[None]:
    """Show each `GraphLowering` with each node's IR, and then with the module that it made."""
    from torch._inductor.graph import GraphLowering

    run_node, compile_to_module = GraphLowering.run_node, GraphLowering.compile_to_module

    def lower(self: Any, node: fx.Node) -> Any:
        result = run_node(self, node)
        on_node(self, node, result)
        return result

    def generate(self: Any) -> Any:
        module = compile_to_module(self)
        on_module(self, module)
        return module

    with (
        mock.patch.object(GraphLowering, "run_node", lower),
        mock.patch.object(GraphLowering, "compile_to_module", generate),
    ):
        yield


@contextmanager
def watch_transformations(on_use: Callable[[str, str], None]) -> Iterator[None]:
    """Name each `pattern`, `pass`, `decomposition` and `lowering` as it is about to be used."""
    from torch._inductor import decomposition, lowering, pattern_matcher
    from torch._inductor.graph import GraphLowering
    from torch.fx.experimental import proxy_tensor
    from torch.fx.passes.graph_transform_observer import GraphTransformObserver

    def decomposed(mode: Any, operator: Any, *_: Any) -> str | None:
        return str(operator) if operator in decomposition.decompositions else None

    def lowered(graph: Any, node: fx.Node) -> str | None:
        operator = node.target
        if not isinstance(operator, torch._ops.OpOverload) or operator in lowering.fallbacks:
            return None
        return None if operator.is_view else str(operator)

    def announcing(kind: str, original: Any, name_of: Callable[..., str | None]) -> Any:
        def announce(*args: Any, **kwargs: Any) -> Any:
            if name := name_of(*args):
                on_use(kind, name)
            return original(*args, **kwargs)

        return announce

    points: list[tuple[str, Any, str, Callable[..., str | None]]] = [
        ("pattern", pattern_matcher.ReplacementPatternEntry, "apply", _pattern_name),
        ("pattern", pattern_matcher.GraphPatternEntry, "apply", _pattern_name),
        ("pattern", pattern_matcher.LoweringPatternEntry, "apply", _pattern_name),
        ("pass", GraphTransformObserver, "apply_gm_pass", lambda self, *_: self.passname),
        ("pass", GraphTransformObserver, "apply_graph_pass", lambda self, *_: self.passname),
        ("decomposition", proxy_tensor, "maybe_handle_decomp", decomposed),
        ("lowering", GraphLowering, "run_node", lowered),
    ]
    with ExitStack() as stack:
        for kind, owner, name, name_of in points:
            if original := getattr(owner, name, None):
                stack.enter_context(
                    mock.patch.object(owner, name, announcing(kind, original, name_of))
                )
        yield


def _pattern_name(entry: Any, *_: Any) -> str | None:
    function = getattr(entry, "handler", None)
    if function is None and inspect.isfunction(entry.extra_check):
        function = inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn")
    return getattr(function, "__name__", None)
