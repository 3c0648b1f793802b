"""Two ways to leave submodules out of compilation.

A graph break inside a loop over layers sends the whole loop back to eager, with every built-in
layer in it, so hiding an innocent layer from Dynamo can cure a case. Cutting the captured graph
leaves all else compiled, and serves unless Dynamo itself is at fault.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.split_module import split_module

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.torch_compat import dynamo
from pytest_e2e_accuracy.triage.model_map import ModelMap, is_within


def hide_from_dynamo(model: nn.Module, paths: Sequence[str], apart_with: Backend | None) -> None:
    for path in paths:
        module = model.get_submodule(path)
        forward = module.forward
        if apart_with is not None:
            forward = _opaque(torch.compile(forward, backend=apart_with))
        module.forward = torch.compiler.disable(forward)


@runs_their_code
def cutting(model: ModelMap, paths: Sequence[str], backend: Backend, *, apart: bool) -> Backend:
    def is_excluded(node: fx.Node) -> bool:
        return any(is_within(around, path) for around in model.stack(node) for path in paths)

    def compile_pieces(graph: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        dynamo.label_with_own_frame(graph)
        # Pieces with odd numbers are the excluded ones.
        pieces, number = {}, 0
        for node in graph.graph.nodes:
            if node.op.startswith("call") and is_excluded(node) != bool(number % 2):
                number += 1
            pieces[node] = number
        if not number:
            return backend(graph, example_inputs)
        split = split_module(graph, graph, pieces.__getitem__, keep_original_order=True)
        for node in split.graph.find_nodes(op="call_module"):
            if apart or not int(node.target.rpartition("_")[2]) % 2:
                _compile_in_place(split.get_submodule(node.target), backend)
        return split

    return compile_pieces


@runs_their_code
def _compile_in_place(piece: Any, backend: Backend) -> None:
    """Dynamo traces the piece again, and must find the same sizes dynamic."""
    inputs = piece.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("example_value") for node in inputs]
    takes_sizes = any(
        isinstance(example, torch.SymInt) and node.users
        for node, example in zip(inputs, examples, strict=True)
    )
    # Dynamo never traces the code that it has had a graph module generate.
    code = piece.graph.python_code("self")
    namespace = {**code.globals}
    exec(code.src, namespace)
    compiled = torch.compile(namespace["forward"], backend=backend, dynamic=takes_sizes or None)

    def forward(*args: Any) -> Any:
        for value, example in zip(args, examples, strict=True):
            for axis, size in enumerate(example.shape if isinstance(example, Tensor) else ()):
                if isinstance(size, torch.SymInt):
                    dynamo.mark_dynamic(value, axis)
        return compiled(piece, *args)

    piece.forward = forward


@runs_their_code
def _opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """`disable` would unwrap a compiled function."""
    return lambda *args, **kwargs: function(*args, **kwargs)
