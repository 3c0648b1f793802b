"""Judges each distinct kernel on its real inputs, against its piece of the graph in float64."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.checker.model.precision import unit_of
from pytest_e2e_accuracy.checker.model.quantised import is_float8
from pytest_e2e_accuracy.checker.model.tensors import private_copy
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.proof import evidence
from pytest_e2e_accuracy.checker.proof.draws import Draws
from pytest_e2e_accuracy.checker.proof.evaluation import AsWritten, WithNoise, WithSomeRounding
from pytest_e2e_accuracy.checker.proof.final_graph import name_of, operators_of
from pytest_e2e_accuracy.checker.proof.kernel_plan import KernelPlan, Task
from pytest_e2e_accuracy.checker.proof.runnable import Runnable, out_of_sight
from pytest_e2e_accuracy.checker.proof.small_terms import (
    NotingTerms,
    Term,
    TermCheck,
    Values,
    WithLargerTerm,
)
from pytest_e2e_accuracy.checker.proof.wide import OutOfReachError, Wide
from pytest_e2e_accuracy.checker.verdict.comparison import Suspect, compare
from pytest_e2e_accuracy.checker.verdict.criterion import EAGER_AS_FAR_OFF, SWAMPED, Criterion
from pytest_e2e_accuracy.checker.verdict.judge import SAMPLES
from pytest_e2e_accuracy.result import Finding, Place, Verdict
from pytest_e2e_accuracy.torch_compat.wrapper import Step, Wrapper

_PRODUCTS = re.compile(r"mm$|convolution|attention|linear")


class KernelCheck:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._wide = plan, Wide(plan.reference_device)
        self.calls = self.judged = 0
        self.findings: list[Finding] = []
        self.places: list[Place] = []
        self.gaps: list[str] = []
        self.evidence: list[str] = []
        self._is_judged: dict[Hashable, bool] = {}
        self._read: dict[Runnable, tuple[Wrapper, KernelPlan]] = {}

    def __call__(self, runnable: Runnable, inputs: list[Any]) -> Any:
        """Takes the place of a graph's compiled code, and runs it."""
        if not runnable.generated:
            self.gaps.append("the backend hands over no kernels")
            return runnable.run(inputs)
        if not runnable.generated.buffers:
            self.gaps.append("Inductor's buffers could not be matched with its graph")
            return runnable.run(inputs)
        if runnable not in self._read:
            wrapper = runnable.generated.wrapper()
            plan = KernelPlan(runnable.graph, runnable.generated.buffers, wrapper.steps)
            self._read[runnable] = wrapper, plan
        wrapper, plan = self._read[runnable]
        if wrapper.is_closed:
            self.gaps.append("the calls of the kernels are not in plain Python")
            return runnable.run(inputs)
        new = {task.signature: task for task in reversed(plan.tasks.values())}
        tasks = {t.steps[-1]: t for key, t in new.items() if key not in self._is_judged}
        outputs = self._run(runnable, wrapper, tasks, inputs) if tasks else runnable.run(inputs)
        passed = (task for task in plan.tasks.values() if self._is_judged.get(task.signature))
        judged = {step for task in passed for step in task.steps}
        self.calls += len(plan.steps)
        self.judged += len(judged.intersection(plan.steps))
        self.gaps += [
            f"{step.name} could not be judged" for step in plan.steps if step not in judged
        ]
        return outputs

    def _run(
        self, runnable: Runnable, wrapper: Wrapper, tasks: Mapping[Step, Task], inputs: list[Any]
    ) -> Any:
        draws = Draws(runnable.graph, inputs)
        uses = Counter[Any](t.sources.get(n, n) for t in tasks.values() for n in t.piece.given)
        with out_of_sight():
            pairs = zip(runnable.graph.inputs, inputs, strict=True)
            kept: dict[Any, Any] = {
                node: private_copy(value) for node, value in pairs if node in uses
            }
        del pairs

        def after(step: Step, written: Mapping[str, Any]) -> None:
            with out_of_sight():
                if task := tasks.get(step):
                    keys = {node: task.sources.get(node, node) for node in task.piece.given}
                    given = {node: kept[key] for node, key in keys.items()}
                    self._is_judged[task.signature] = self._judge(task, given, written, draws)
                    uses.subtract(keys.values())
                    for key in keys.values():
                        kept[key] = kept[key] if uses[key] else None
                kept.update(
                    {name: private_copy(value) for name, value in written.items() if uses[name]}
                )

        with draws:
            return wrapper.with_hook(after)(inputs)

    def _judge(
        self, task: Task, given: dict[fx.Node, Any], written: Mapping[str, Any], draws: Draws
    ) -> bool:
        try:
            given |= {node: _as_node(given[node], node, draws) for node in task.sources}
            nodes = {content.node: written[name] for name, content in task.results.items()}
            real = {node: _as_node(value, node, draws) for node, value in nodes.items()}
            findings = self._findings(task, given, real, draws)
        except OutOfReachError as error:
            self.gaps.append(str(error))
            return False
        self.findings += findings.values()
        if wrong := [node for node, f in findings.items() if f.verdict is Verdict.FAIL]:
            first = min(wrong, key=draws.graph.order.__getitem__)
            self.places.append(_place(task, first, findings, draws))
            self.evidence += evidence.of_kernel(task, findings)
        # A library's result that is all noise, but no more than eager gets from it, is no gap.
        is_judged = any(
            finding.verdict is not Verdict.UNCHECKED
            or (not task.steps[-1].source and finding.note in (EAGER_AS_FAR_OFF, SWAMPED))
            for finding in findings.values()
        )
        if findings and not is_judged:
            note = next(iter(findings.values())).note
            self.gaps.append(f"{task.steps[-1].name} could not be judged: {note}")
        return is_judged

    def _findings(
        self, task: Task, given: dict[fx.Node, Any], real: dict[fx.Node, Tensor], draws: Draws
    ) -> dict[fx.Node, Finding]:
        piece, plan, wide = task.piece, self._plan, self._wide
        exact = (noting := NotingTerms(draws, wide)).run(piece, given)
        exact = {node: value for node, value in exact.items() if value is not None}
        # A library rounds inside as it does for eager. A generated kernel rounds what it stores.
        multiplies = any(_PRODUCTS.search(name_of(node)) for node in piece.computed)
        is_as_eager = multiplies or not all(step.source for step in task.steps)
        terms = TermCheck(real, {} if is_as_eager else exact, plan.tolerance)
        eager = AsWritten(draws).run(piece, given) if is_as_eager else exact
        outcomes = {}
        for node in list(exact):
            dtype = real[node].dtype
            value, theirs = _comparable(real[node]), _comparable(eager[node].to(dtype))
            unit = _unit(piece.rounded_to(node), plan.precision.tf32 and multiplies)
            criterion = Criterion(unit, plan.tolerance)
            reference = _comparable(_with_overflowed_masks(exact.pop(node), dtype))
            outcomes[node] = compare(node.name, "", value, theirs, reference, criterion)
        del eager
        findings = _after_second_look(outcomes, self._samples(WithNoise, task, given, draws))
        outcomes.clear()

        def with_larger(term: Term) -> Values:
            return WithLargerTerm(draws, wide, term).run(piece, given)

        def samples() -> Iterator[Values]:
            yield AsWritten(draws).run(piece, given)
            yield from self._samples(WithSomeRounding, task, given, draws)

        return findings | terms.failures(findings, noting.small_terms(), with_larger, samples())

    def _samples(
        self, kind: type[WithNoise], task: Task, given: dict[fx.Node, Any], draws: Draws
    ) -> Iterator[dict[fx.Node, Any]]:
        for seed in range(SAMPLES):
            noisy = kind(draws, self._wide, seed)
            unrounded = {node: noisy.before_rounding(given[node]) for node in task.unrounded}
            yield noisy.run(task.piece, given | unrounded)


def _after_second_look(
    outcomes: Mapping[fx.Node, Finding | Suspect], samples: Iterator[dict[fx.Node, Any]]
) -> dict[fx.Node, Finding]:
    suspects = {node: o for node, o in outcomes.items() if not isinstance(o, Finding)}
    while suspects and (sample := next(samples, None)):
        for node, suspect in suspects.items():
            suspect.add_sample(_comparable(sample.pop(node)))
        sample.clear()
        suspects = {n: s for n, s in suspects.items() if s.finding().verdict is Verdict.FAIL}
    return {n: o if isinstance(o, Finding) else o.finding() for n, o in outcomes.items()}


def _unit(dtype: torch.dtype, tf32: bool) -> float:
    """A half result is rounded once, which a model's unit allows for twice over."""
    return unit_of(dtype, tf32) / (2 if dtype.itemsize == 2 else 1)


def _with_overflowed_masks(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast rounds a mask of float32's lowest value to minus infinity, and rightly so."""
    if dtype in (torch.float16, torch.bfloat16) and (lost := exact.to(dtype).isneginf()).any():
        return exact.masked_fill(lost, -math.inf)
    return exact


def _comparable(value: Tensor) -> Tensor:
    """A float8 value is in the right bucket or not, as a whole number is."""
    return value.view(torch.uint8) if is_float8(value) else value


def _as_node(value: Any, node: fx.Node, draws: Draws) -> Tensor:
    """A buffer has its node's elements in their order, but maybe in another shape."""
    example = node.meta["val"]
    shape = draws.size_of(example.shape)
    fits = isinstance(value, Tensor) and value.numel() == math.prod(shape)
    if not fits or value.dtype != example.dtype:
        raise OutOfReachError(f"a buffer of {operators_of([node])} has another shape or dtype")
    shaped: Tensor = value.reshape(shape)
    return shaped


def _place(task: Task, wrong: fx.Node, findings: Mapping[fx.Node, Finding], draws: Draws) -> Place:
    """A kernel may have many loops, so it is narrowed to what leads from right to wrong."""
    graph, finding = draws.graph, findings[wrong]
    right = {node: node for node, f in findings.items() if f.verdict is Verdict.PASS}
    wanted = [content for content in task.results.values() if content.node is wrong]
    nodes = graph.piece(wanted, {node: node for node in task.piece.given} | right).computed
    nodes = nodes or [wrong]  # A copy computes nothing.
    return Place(
        "kernel",
        graph.direction,
        graph.module_of(nodes),
        operators_of(nodes),
        " and ".join(step.name for step in task.steps),
        finding.error if finding.error is not None and math.isfinite(finding.error) else None,
        finding.allowed,
    )
