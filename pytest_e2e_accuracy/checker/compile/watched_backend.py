"""The backend that Dynamo is given: the user's own, with a record of its graphs and draws."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import fx

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.backends import resolve_backend
from pytest_e2e_accuracy.checker.compile.compilation import Compilation
from pytest_e2e_accuracy.checker.compile.compiled_run import Graph
from pytest_e2e_accuracy.checker.compile.parking import Parking
from pytest_e2e_accuracy.checker.compile.speedups import collector_paused
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.randomness.dropout_sites import plan_dropout
from pytest_e2e_accuracy.checker.randomness.inductor_draws import Recipe, read_recipes
from pytest_e2e_accuracy.checker.randomness.recorder import Recorder
from pytest_e2e_accuracy.checker.randomness.unused_draws import draw_sites
from pytest_e2e_accuracy.torch_compat import dynamo, inductor


class WatchedBackend:
    def __init__(self, compilation: Compilation, evidence: Path | None, turns: Turns) -> None:
        self.live_dropout = True
        self.parking: Parking | None = None
        self.recorder = Recorder()
        self.graphs_run: set[Graph] = set()
        """This and `recorder` are of the current call."""
        self.code: list[str] = []
        self._backend = resolve_backend(compilation.backend)
        self.__name__ = getattr(compilation.backend, "__name__", str(compilation.backend))
        """Dynamo's messages name the backend by it."""
        self._arguments = compilation.backend_arguments
        self._evidence, self._turns = evidence, turns
        self._graph_numbers, self._code_numbers = itertools.count(1), itertools.count(1)

    def __call__(self, graph: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        sites = plan_dropout(graph, live=self.live_dropout)
        draws = draw_sites(graph.graph)
        dynamo.label_with_own_frame(graph)
        self.save(f"graph_{next(self._graph_numbers)}.py", graph.print_readable(False))
        sizes_in, described = dynamo.size_reader(graph.graph), Graph.of(graph, example_inputs)
        recipes: list[Recipe] = []

        def after_joint_passes(joint: fx.Graph) -> None:
            recipes.extend(read_recipes(joint))
            self._turns.trim()  # Those passes time some matrix products.

        if self.parking:
            self.parking.park(example_inputs, described.operators.total())
        with (
            inductor.watch_inductor_draws(after_joint_passes),
            collector_paused(for_good=bool(self.parking)),
        ):
            compiled = _theirs(self._backend, graph, example_inputs, **self._arguments)

        def run_graph(*args: Any) -> Any:
            if dynamo.is_tracing():
                return _theirs(compiled, *args)
            if self.parking:
                self.parking.resume()
            self.graphs_run.add(described)
            size_of = sizes_in(args)
            with self.recorder.inside_graph(
                [replace(site, shape=size_of(site.shape)) for site in sites],
                [replace(recipe, size=size_of(recipe.size)) for recipe in recipes],
                [replace(draw, shape=size_of(draw.shape)) for draw in draws],
            ):
                return _theirs(compiled, *args)

        return run_graph

    def save_code(self, code: str) -> None:
        self.code.append(code)
        self.save(f"output_code_{next(self._code_numbers)}.py", code)

    def save(self, name: str, text: str) -> None:
        if self._evidence is not None:
            self._evidence.mkdir(parents=True, exist_ok=True)
            (self._evidence / name).write_text(text, encoding="utf-8")


@runs_their_code
def _theirs(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
