"""Faults in real Inductor's graphs and lowerings, each with a switch, so that it compiles once."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._inductor import compile_fx, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from pytest_e2e_accuracy.checker.proof.final_graph import FinalGraph, is_float, only_moves
from pytest_e2e_accuracy.torch_compat import dynamo

aten, prims = torch.ops.aten, torch.ops.prims
GAINS = {"graph": 1.005, "kernel": 1.03, "precision": 0.0}
_MOST_SITES = 1024
_narrow_sums: set[int] = set()


@torch.library.custom_op("planted::running_sum", mutates_args=())
def running_sum(x: Tensor, axes: list[int], keepdim: bool, site: int) -> Tensor:
    """When switched on, 16 lanes each keep a sum in bfloat16."""
    exact = x.sum(axes, keepdim).contiguous()
    if site not in _narrow_sums:
        return exact
    rows = x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)
    lanes = torch.zeros_like(rows[:16], dtype=torch.bfloat16)
    for chunk in rows.split(16):
        lanes[: len(chunk)] += chunk
    return sum(lanes).to(exact.dtype).reshape(exact.shape).contiguous()


@running_sum.register_fake
def _(x: Tensor, axes: list[int], keepdim: bool, site: int) -> Tensor:
    return x.sum(axes, keepdim).contiguous()


@dataclass(frozen=True)
class Site:
    number: int
    kind: str
    direction: str
    operator: str
    module_ids: tuple[int, ...]
    node: str


class Planter:
    """Picks up to so many nodes for each kind of fault in each graph, at random."""

    def __init__(self, device: str, counts: dict[str, int], seed: int = 0) -> None:
        self.sites: list[Site] = []
        self._gains = torch.ones(_MOST_SITES, device=device)
        self._counts, self._random = counts, random.Random(seed)
        self._in_lowering: dict[fx.Node, Site] = {}

    @contextmanager
    def planting(self) -> Iterator[None]:
        passes, lower = compile_fx.post_grad_passes, GraphLowering.call_function

        def after_passes(module: fx.GraphModule, *args: Any, **kwargs: Any) -> None:
            passes(module, *args, **kwargs)
            self._plant(module)

        def lowered(graph: Any, target: Any, args: Any, kwargs: Any) -> Any:
            site = self._in_lowering.pop(graph.current_node, None)
            if site and site.kind == "precision":
                handler = lowering.fallback_handler(torch.ops.planted.running_sum.default, False)
                return handler(args[0], list(args[1]), args[2:3] == (True,), site.number)
            result = lower(graph, target, args, kwargs)
            return self._scaled(result, site) if site else result

        with (
            mock.patch.object(compile_fx, "post_grad_passes", after_passes),
            mock.patch.object(GraphLowering, "call_function", lowered),
        ):
            yield

    @contextmanager
    def switched_on(self, site: Site) -> Iterator[None]:
        self._gains[site.number] = GAINS[site.kind]
        _narrow_sums.add(site.number)
        try:
            yield
        finally:
            self._gains[site.number] = 1
            _narrow_sums.clear()

    def _plant(self, module: fx.GraphModule) -> None:
        graph = FinalGraph(module, False, {})
        is_backward = any(node.name.startswith("tangents") for node in graph.inputs)
        varying = {node for node in graph.inputs if is_float(node)}
        for node in graph.order:
            varying.update([node] if varying.intersection(node.all_input_nodes) else [])
        # What is only compared with zero, as in a ReLU's backward, is the same at any scale.
        felt = {*graph.outputs, *graph.changes_to_inputs}
        for node in reversed(graph.order):
            felt.update(node.all_input_nodes if node in felt and not _is_mask(node) else [])
        free = [n for n in graph.order if n in varying and n in felt and is_float(n)]
        free = [node for node in free if not (only_moves(node) or graph.is_changed(node))]
        for kind, count in self._counts.items():
            eligible = [node for node in free if kind != "precision" or _is_long_sum(node)]
            for node in self._random.sample(eligible, min(count, len(eligible))):
                free.remove(node)
                direction = "backward" if is_backward else "forward"
                origin = dynamo.source_operator(node), tuple(dynamo.module_ids(node)), node.name
                self.sites.append(site := Site(len(self.sites), kind, direction, *origin))
                if kind == "graph":
                    self._scale_in_graph(module, node, site)
                else:
                    self._in_lowering[node] = site
        module.recompile()

    def _scale_in_graph(self, module: fx.GraphModule, node: fx.Node, site: Site) -> None:
        graph, example, users = module.graph, node.meta["val"], list(node.users)
        module.register_buffer("planted_gains", self._gains)

        def add(target: Any, *args: Any) -> fx.Node:
            added = graph.call_function(target, args)
            added.meta = {**node.meta, "val": target(*fx.map_arg(args, lambda n: n.meta["val"]))}
            return added

        with graph.inserting_before(node.next), example.fake_mode as mode:
            gains = graph.get_attr("planted_gains")
            gains.meta["val"] = mode.from_tensor(self._gains, static_shapes=True)
            wide = add(prims.convert_element_type.default, node, torch.float32)
            scaled = add(aten.mul.Tensor, wide, add(aten.select.int, gains, 0, site.number))
            result = add(prims.convert_element_type.default, scaled, example.dtype)
        for user in users:
            user.replace_input_with(node, result)

    def _scaled(self, result: Any, site: Site) -> Any:
        gain = lowering.select(V.graph.add_tensor_constant(self._gains), 0, site.number)
        scaled = lowering.mul(lowering.to_dtype(result, torch.float32), gain)
        return lowering.to_dtype(scaled, result.get_dtype())


def _is_mask(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.bool


def _is_long_sum(node: fx.Node) -> bool:
    if node.target is not aten.sum.dim_IntList or not node.args[1] or node.kwargs:
        return False
    return node.args[0].meta["val"].numel() >= 16 * node.meta["val"].numel()
