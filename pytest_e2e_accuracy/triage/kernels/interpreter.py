"""Runs Inductor's final graphs eagerly in place of their kernels, to tell which is at fault."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.torch_compat import inductor, operators
from pytest_e2e_accuracy.torch_compat.inductor import (
    compile_with_inductor,
    inductor_random,
    is_inductor_draw,
)


def interpret_instead() -> AbstractContextManager[None]:
    @runs_their_code
    def replace_call(lowering: Any, module: Any) -> None:
        graph = lowering.module
        if is_the_models(graph):
            module.call = lambda inputs: _SameDraws(graph).boxed_run(inputs)

    operators.require_tensor_tools()
    return inductor.watch_generated_modules(replace_call)


def is_the_models(graph: fx.GraphModule) -> bool:
    """False for a graph that only recovers random numbers from a seed that it is given."""
    seeds = (node.all_input_nodes[-1] for node in graph.graph.nodes if is_inductor_draw(node))
    return not any(seed.op == "placeholder" for seed in seeds)


class _SameDraws(fx.Interpreter):
    """Draws as Inductor's kernels do, so that the check can recover the numbers."""

    @runs_their_code
    def run_node(self, node: fx.Node) -> Any:
        args, _ = self.fetch_args_kwargs_from_env(node)
        if str(node.target) == "prims.inductor_seeds.default":
            return torch.randint(-(2**63), 2**63 - 1, [args[0]], device=args[1])
        if is_inductor_draw(node):
            size, seed, distribution = args[:3]
            with operators.unobserved():
                return _draw(tuple(size), distribution, seed.device)(seed)[0]
        if _is_cast_of_a_draw(node) and all(map(_is_mask, node.users)):
            return args[0]  # A kernel does not round what it never stores.
        return super().run_node(node)


def _is_cast_of_a_draw(node: fx.Node) -> bool:
    is_cast = node.target is torch.ops.prims.convert_element_type.default
    return is_cast and is_inductor_draw(node.all_input_nodes[0])


def _is_mask(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) is torch.bool


@cache
def _draw(size: tuple[int, ...], distribution: str, device: torch.device) -> Any:
    def draw(seed: Tensor) -> tuple[Tensor]:
        return (inductor_random(size, seed, distribution),)

    return compile_with_inductor(draw, torch.zeros((), dtype=torch.int64, device=device))
