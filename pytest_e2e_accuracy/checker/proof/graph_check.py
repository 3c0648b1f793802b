"""Compares the compiler's final graphs with the model, both in float64."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.model.instance import Instance, Observation
from pytest_e2e_accuracy.checker.model.precision import unit_of
from pytest_e2e_accuracy.checker.model.tensors import is_large, private_copy
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.proof.divergence import Traces, in_range
from pytest_e2e_accuracy.checker.proof.draws import Draws
from pytest_e2e_accuracy.checker.proof.evaluation import InFloat64
from pytest_e2e_accuracy.checker.proof.evidence import of_keys
from pytest_e2e_accuracy.checker.proof.folded_shadows import FoldedShadows
from pytest_e2e_accuracy.checker.proof.runnable import Runnable, StandIn, out_of_sight
from pytest_e2e_accuracy.checker.proof.shadows import Shadows
from pytest_e2e_accuracy.checker.proof.wide import OutOfReachError, Wide
from pytest_e2e_accuracy.checker.randomness.replaying import replay
from pytest_e2e_accuracy.checker.randomness.tape import Tape
from pytest_e2e_accuracy.checker.verdict.criterion import EAGER_FACTOR, Criterion
from pytest_e2e_accuracy.checker.verdict.limits import finding_of
from pytest_e2e_accuracy.checker.verdict.measure import as_matrix
from pytest_e2e_accuracy.result import Finding, Place, Verdict
from pytest_e2e_accuracy.torch_compat import operators
from pytest_e2e_accuracy.torch_compat.inductor_ir import Content

_SHARE_OF_NOISE = 2.0**-16
"""Of a key's real rounding error, which tells how much it cancels: float32's, from bfloat16's."""
_KEPT_WHOLE = 2**12
_CHUNK = 2**22
Sketches = dict[str, Tensor]
CompiledCall = Callable[[int, Callable[[Instance], Any], StandIn], Observation]
"""Makes a call again with the compiled code, inside the context that it gets for the instance."""


@dataclass
class GraphCheck:
    plan: Plan
    tapes: Sequence[Tape]
    call_compiled: CompiledCall
    findings: list[Finding] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)

    def judge(self, call: int) -> None:
        """Raises `OutOfReachError` if it cannot."""
        ours = self._of_graphs(call)
        kinds, exact, drew_in_order = self._of_model(call)
        noise = self._noise(call, exact)
        found = self._compare(ours, exact, noise)
        if _fails(found):
            if not drew_in_order:
                raise OutOfReachError("rounding decides which random numbers are drawn")
            _, folded, _ = self._of_model(call, FoldedShadows)
            found = self._compare(ours, folded, noise)
        if _fails(found):  # The compiler may have folded only some of the constants.
            shifts = {key: folded.get(key, exact[key]) - exact[key] for key in exact}
            noise = {key: noise[key] + EAGER_FACTOR * shifts[key] for key in exact}
            # A loss is one number, which this one way of folding may leave alone by luck.
            shares = [float(shifts[k].norm() / exact[k].norm()) for k in exact if exact[k].any()]
            found = self._compare(ours, exact, noise, statistics.median_high(shares or [0.0]))
        self.findings += found.values()
        if wrong := {key: f for key, f in found.items() if f.verdict is Verdict.FAIL}:
            forward = [f for key, f in wrong.items() if kinds[key] != "gradient"]
            worst = max(forward or wrong.values(), key=lambda finding: finding.ratio)
            self.places.append(self._place(call, "forward" if forward else "backward", worst))
            self.evidence += of_keys(found)

    def _noise(self, call: int, exact: Sketches) -> Sketches:
        instance = self.plan.instance(step=self.plan.first_step(call))
        observation, _ = replay(self.plan, self.tapes, call, instance)
        eager = _sketches(observation, Wide(self.plan.reference_device))
        alike = {k: value for k, value in eager.items() if value.shape == exact.get(k, value).shape}
        return {k: (alike.get(k, value) - value) * _SHARE_OF_NOISE for k, value in exact.items()}

    def _compare(
        self, ours: Sketches, model: Sketches, noise: Sketches, unit: float = 0.0
    ) -> dict[str, Finding]:
        """A key that is missing, or of another shape, fails end to end."""
        criterion = Criterion(max(unit, unit_of(torch.float32)), self.plan.tolerance)
        keys = (k for k in noise if k in ours and k in model and ours[k].shape == model[k].shape)
        return {k: finding_of(ours[k], model[k], [model[k] + noise[k]], criterion) for k in keys}

    def _place(self, call: int, direction: str, worst: Finding) -> Place:
        traces = Traces()
        for kind in (Shadows, FoldedShadows):
            self._of_model(call, kind, traces)
        self._of_graphs(call, traces)
        module, names = traces.divergence(direction)
        error = worst.error if worst.error is not None and math.isfinite(worst.error) else None
        return Place("graph", direction, module, names, "", error, worst.allowed)

    def _of_model(
        self, call: int, kind: type[Shadows] = Shadows, traces: Traces | None = None
    ) -> tuple[dict[str, str], Sketches, bool]:
        """Each key's kind, its value in float64, and whether it drew in the real call's order."""
        instance = self.plan.instance(step=self.plan.first_step(call))
        shadows = kind(Wide(self.plan.reference_device), _large_weights(instance))
        shadows.on_value = traces.add_of_model if traces else shadows.on_value
        with (
            operators.without_cudnn(),  # Its batch norm keeps state of its own dtype.
            operators.without_autocast_cache(),  # It would keep a shadow of every weight.
            shadows,
        ):
            observation, player = replay(self.plan, self.tapes, call, instance)
        kinds = {key: seen.kind for key, seen in observation.items()}
        return kinds, _of_shadows(observation, shadows), player.is_in_order

    def _of_graphs(self, call: int, traces: Traces | None = None) -> Sketches:
        made: list[Shadows] = []

        def shadows_for(instance: Instance) -> Shadows:
            made.append(Shadows(Wide(self.plan.reference_device), _large_weights(instance)))
            return made[0]

        def stand_in(runnable: Runnable, inputs: list[Any]) -> Any:
            with out_of_sight():
                return _with_shadows(runnable, inputs, made[0], traces)

        observation = self.call_compiled(call, shadows_for, stand_in)
        return _of_shadows(observation, made[0])


def _fails(findings: dict[str, Finding]) -> bool:
    return any(finding.verdict is Verdict.FAIL for finding in findings.values())


def _large_weights(instance: Instance) -> list[Tensor]:
    return [weight for weight in instance.module.parameters() if is_large(weight)]


def _with_shadows(
    runnable: Runnable, inputs: list[Any], shadows: Shadows, traces: Traces | None
) -> Any:
    """The real run draws the random numbers, and lays out the results."""
    graph, given = runnable.graph, {}
    try:
        for node, value in zip(graph.inputs, () if shadows.gap else inputs, strict=False):
            given[node] = _held(value, shadows, graph.is_changed(node))
    except OutOfReachError as error:
        shadows.give_up(str(error))
    changed = {n: v for n, v in zip(graph.inputs, inputs, strict=True) if graph.is_changed(n)}
    with Draws(graph, inputs) as draws:
        outputs = runnable.run(inputs)
    if shadows.gap:
        return outputs
    pairs = [*zip(graph.outputs, outputs, strict=True), *changed.items()]
    pairs = [(n, v) for n, v in pairs if isinstance(v, Tensor) and not shadows.is_weight(v)]
    end = graph.module.graph.output_node()
    piece = graph.piece((Content(node, end) for node, _ in pairs), {})
    evaluation = InFloat64(draws, shadows.wide)
    evaluation.on_value = traces.recorder(graph) if traces else evaluation.on_value
    try:
        exact = evaluation.run(piece, _TakenOnce(given))
        values = [exact[node] for node, _ in pairs]
        del exact
        for _, real in reversed(pairs):
            shadows.attach(real, values.pop())
    except OutOfReachError as error:
        shadows.give_up(str(error))
    return outputs


class _TakenOnce(dict[Any, Any]):
    """So that backward frees what forward saved, as it goes."""

    def __init__(self, values: dict[Any, Any]) -> None:
        super().__init__(values)
        values.clear()

    def __getitem__(self, key: Any) -> Any:
        return self.pop(key)


def _held(value: Any, shadows: Shadows, is_changed: bool) -> Any:
    """The compiled code may use an input's memory for something else."""
    if not isinstance(value, Tensor):
        return value
    shadow = shadows.of(value, to_write=is_changed)
    if shadow is not value or value.layout != torch.strided or shadows.is_weight(value):
        return shadow
    return private_copy(value)


def _of_shadows(observation: Observation, shadows: Shadows) -> Sketches:
    if shadows.gap:
        raise OutOfReachError(shadows.gap)
    exact = {key: seen._replace(value=shadows.of(seen.value)) for key, seen in observation.items()}
    return _sketches(exact, shadows.wide)


def _sketches(observation: Observation, wide: Wide) -> Sketches:
    values = {key: seen.value for key, seen in observation.items() if seen.kind != "state"}
    return {
        key: _sketch(value, wide)
        for key, value in values.items()
        if (value.is_floating_point() or value.is_complex()) and value.itemsize > 1
    }


def _sketch(value: Tensor, wide: Wide) -> Tensor:
    """A random sum of each row. It keeps the size of any error, and two whole sets do not fit."""
    matrix = as_matrix(value)
    if matrix.numel() <= _KEPT_WHOLE:
        return in_range(wide.of(matrix)).cpu()
    generator, columns = torch.Generator().manual_seed(0), matrix.size(1)
    weights = torch.randn(columns, 4, dtype=torch.float64, generator=generator)
    weights, parts = weights.to(wide.of(matrix.device)), matrix.split(1 + _CHUNK // columns)
    return torch.cat([in_range(wide.of(part)) @ weights for part in parts]).cpu()
