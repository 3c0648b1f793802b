"""A backend on AOTAutograd's graphs, in which one node at a time can be made wrong."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from functorch.compile import default_partition, make_boxed_func
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import compile_fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.verdict.fault_kinds import Kind
from pytest_e2e_accuracy.checker.reference.float64 import everything_in_float64

_ONLY_MOVES_DATA = ("_unsafe_view", "clone", "detach", "lift_fresh_copy", "copy")
_FLOAT64_NOISE = 1e-10


@dataclass(frozen=True, eq=False)
class Fault:
    kind: Kind
    direction: str
    node: fx.Node
    pick: int


class Planter:
    """Compiles once; `fault` then decides what the next run computes."""

    def __init__(self) -> None:
        self.fault: Fault | None = None
        self.through_inductor = False
        self._graphs: list[tuple[str, fx.GraphModule]] = []
        self._wide: list[tuple[str, Tensor]] | None = None
        self._inductor: dict[tuple[fx.GraphModule, Fault | None], Any] = {}
        self._compiled: Any = None
        self._aot = aot_autograd(
            fw_compiler=lambda graph, _: self._add("forward", graph),
            bw_compiler=lambda graph, _: self._add("backward", graph),
            partition_fn=default_partition,
        )

    def backend(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._compiled = self._aot(graph, inputs)
        return self._compiled

    def as_compiled(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """The backend for the same model again: the faults are nodes of the first compilation."""
        return self._compiled

    def draw(self, kind: Kind, direction: str, rng: random.Random) -> Fault | None:
        graphs = [graph for way, graph in self._graphs if way == direction]
        nodes = [n for g in graphs for n in g.graph.nodes if _computes(n) and kind.applies(n)]
        return Fault(kind, direction, rng.choice(nodes), rng.randrange(2**31)) if nodes else None

    @contextmanager
    def in_float64(self) -> Iterator[list[Tensor]]:
        """Runs the same graphs wide, and gives their results, less what is saved for backward."""
        results: list[Tensor] = []
        self._wide = []
        try:
            yield results
            saved = {
                node.name
                for direction, graph in self._graphs
                for node in graph.graph.find_nodes(op="placeholder")
                if direction == "backward"
            }
            results += [value for name, value in self._wide if name not in saved]
        finally:
            self._wide = None

    def _add(self, direction: str, graph: fx.GraphModule) -> Callable[..., Any]:
        self._graphs.append((direction, graph))

        def run(*args: Any) -> Any:
            fault = self.fault if self.fault and self.fault.node.graph is graph.graph else None
            if self._wide is not None:
                return self._run_wide(direction, graph, fault, args)
            if fault is None:
                return graph(*args)
            if self.through_inductor:
                return self._run_inductor(graph, fault, args)
            return _Faulty(graph, fault).run(*args)

        return make_boxed_func(run)

    def _run_wide(
        self, direction: str, graph: fx.GraphModule, fault: Fault | None, args: Any
    ) -> Any:
        assert self._wide is not None
        saved = dict(self._wide) if direction == "backward" else {}
        placeholders = graph.graph.find_nodes(op="placeholder")
        wide = [saved.get(n.name, _widen(a)) for n, a in zip(placeholders, args, strict=True)]
        with everything_in_float64():
            results = _Faulty(graph, fault).run(*wide)
        narrow = []
        for node, value in zip(graph.graph.output_node().args[0], results, strict=True):
            if isinstance(value, Tensor):
                self._wide.append((node.name, value))
                value = value.to(node.meta["val"].dtype)
            narrow.append(value)
        return narrow

    def _run_inductor(self, graph: fx.GraphModule, fault: Fault, args: Any) -> Any:
        args = [a.detach() if isinstance(a, Tensor) else a for a in args]
        if (graph, fault) not in self._inductor:
            with _disable_current_modes(), torch.no_grad():
                traced = make_fx(lambda *a: _Faulty(graph, fault).run(*a), tracing_mode="fake")(
                    *args
                )
                settings = {"fallback_random": True}
                self._inductor[graph, fault] = compile_fx(traced, args, config_patches=settings)
        return self._inductor[graph, fault](*args)


def changes(clean: list[Tensor], faulty: list[Tensor]) -> float:
    """The largest relative change of a float64 result, or 0 if none is above float64's noise."""
    pairs = [
        (a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(1e30, 0, 0))
        for a, b in zip(clean, faulty, strict=True)
    ]
    # Against its own size, a gradient that cancels to zero would always seem changed.
    least = 1e-4 * float(torch.stack([a.norm() for a, _ in pairs]).median())
    change = max(float((a - b).norm()) / (max(float(a.norm()), least) or 1.0) for a, b in pairs)
    return change if change > _FLOAT64_NOISE else 0.0


class _Faulty(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, fault: Fault | None) -> None:
        super().__init__(graph)
        self._fault = fault

    def run_node(self, node: fx.Node) -> Any:
        if self._fault is None or node is not self._fault.node:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        wrong = self._fault.kind.compute(node.target, list(args), kwargs, self._fault.pick)
        if isinstance(wrong, Tensor):
            return _laid_out_as(wrong, node.meta["val"])
        return (_laid_out_as(wrong[0], node.meta["val"][0]), *wrong[1:])


def _laid_out_as(value: Tensor, example: Tensor) -> Tensor:
    """Later views depend on the strides."""
    return value.new_empty_strided(example.shape, example.stride()).copy_(value)


def _widen(value: Any) -> Any:
    return (
        value.detach().double()
        if isinstance(value, Tensor) and value.is_floating_point()
        else value
    )


def _computes(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.is_view:
        return False
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) else value
    is_float = isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0
    name = str(node.target).split(".")[1]
    return is_float and bool(node.all_input_nodes) and name not in _ONLY_MOVES_DATA
