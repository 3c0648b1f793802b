"""Compiled code with the graph that it was made from, so that a check can take its place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import fx, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.proof.final_graph import FinalGraph
from pytest_e2e_accuracy.torch_compat import inductor, operators
from pytest_e2e_accuracy.torch_compat.inductor_ir import BufferReader, Buffers, watch_copies
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError
from pytest_e2e_accuracy.torch_compat.wrapper import Wrapper

Boxed = Callable[[list[Any]], Any]
"""Takes its arguments in a list, which it may empty."""
StandIn = Callable[["Runnable", list[Any]], Any]


@dataclass(frozen=True)
class Generated:
    module: Any
    buffers: Buffers | None

    def wrapper(self) -> Wrapper:
        return Wrapper(self.module, Path(self.module.__file__).read_text(encoding="utf-8"))


@dataclass(eq=False)
class Runnable:
    module: fx.GraphModule
    run: Boxed
    paths: Mapping[int, str]
    generated: Generated | None = None
    """Of Inductor's."""
    is_backward: bool = False

    @cached_property
    def graph(self) -> FinalGraph:
        return FinalGraph(self.module, self.is_backward, self.paths)


class Handovers:
    """Of one compiled run."""

    listening: Handovers | None = None

    def __init__(self) -> None:
        self.count = 0
        self.stand_in: StandIn | None = None
        self.ran: set[Runnable] = set()
        self.lack = ""
        """Why Inductor cannot be watched."""
        self._paths: dict[int, str] = {}
        self._readers: dict[Any, BufferReader] = defaultdict(BufferReader)
        self._unread: WeakSet[Any] = WeakSet()

    def learn(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}

    @contextmanager
    def listen(self) -> Iterator[None]:
        def on_node(lowering: Any, node: fx.Node, result: Any) -> None:
            with self._reading(lowering) as reader:
                reader.add(lowering, node, result)

        def on_copy(lowering: Any, source: Any, copy: Any) -> None:
            with self._reading(lowering) as reader:
                reader.add_copy(source, copy)

        with ExitStack() as stack:
            stack.callback(self._readers.clear)
            stack.callback(setattr, Handovers, "listening", Handovers.listening)
            try:
                operators.require_tensor_tools()
                Handovers.listening = self
                stack.enter_context(watch_copies(on_copy))
                stack.enter_context(inductor.watch_generated_modules(self._on_module, on_node))
            except MovedApiError as error:
                self.lack = str(error)
            yield

    def take(self, graph: fx.GraphModule, run: Boxed, generated: Generated | None = None) -> Boxed:
        """Returns what to call in place of `run`."""
        runnable = Runnable(graph, run, self._paths, generated)
        self.count += 1

        @runs_their_code
        def call(inputs: list[Any]) -> Any:
            runnable.is_backward = operators.is_in_backward()
            self.ran.add(runnable)
            return self.stand_in(runnable, inputs) if self.stand_in else run(inputs)

        return call

    def _on_module(self, lowering: Any, module: Any) -> None:
        buffers = None
        with self._reading(lowering) as reader:
            buffers = None if lowering in self._unread else reader.read(lowering)
        del self._readers[lowering]
        module.call = self.take(lowering.module, module.call, Generated(module, buffers))

    @contextmanager
    def _reading(self, lowering: Any) -> Iterator[BufferReader]:
        """IR that we do not know must not stop the user's compilation. It leaves a gap."""
        try:
            yield self._readers[lowering]
        except Exception:
            self._unread.add(lowering)


def hand_over(graph: fx.GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    if (handovers := Handovers.listening) is None:
        return compiled
    is_boxed = getattr(compiled, "_boxed_call", False)

    @runs_their_code
    def unboxed(inputs: list[Any]) -> Any:
        return compiled(*inputs)

    call = handovers.take(graph, compiled if is_boxed else unboxed)

    def in_its_place(*args: Any) -> Any:
        return call(args[0] if is_boxed else list(args))

    if is_boxed:
        vars(in_its_place)["_boxed_call"] = True
    return in_its_place


@contextmanager
def out_of_sight() -> Iterator[None]:
    """For a check's own arithmetic, in the midst of the model's."""
    with operators.unobserved(), operators.without_autocast(), torch.no_grad():
        yield
