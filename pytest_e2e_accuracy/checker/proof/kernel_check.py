"""Runs the compiled code step by step, and has each distinct kernel judged on its real inputs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor, fx

from pytest_e2e_accuracy.checker.model.tensors import private_copy
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.proof import evidence
from pytest_e2e_accuracy.checker.proof.draws import Draws
from pytest_e2e_accuracy.checker.proof.final_graph import operators_of
from pytest_e2e_accuracy.checker.proof.kernel_plan import KernelPlan, Task
from pytest_e2e_accuracy.checker.proof.kernel_verdict import KernelCall
from pytest_e2e_accuracy.checker.proof.runnable import Runnable, out_of_sight
from pytest_e2e_accuracy.checker.proof.wide import OutOfReachError
from pytest_e2e_accuracy.checker.verdict.criterion import EAGER_AS_FAR_OFF, SWAMPED
from pytest_e2e_accuracy.result import Finding, Place, Verdict
from pytest_e2e_accuracy.torch_compat.wrapper import Step, Wrapper


class KernelCheck:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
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
        uses = Counter[Any](t.sources.get(n, n) for t in tasks.values() for n in t.given)
        with out_of_sight():
            pairs = zip(runnable.graph.inputs, inputs, strict=True)
            kept: dict[Any, Any] = {
                node: private_copy(value) for node, value in pairs if node in uses
            }
        del pairs

        def after(step: Step, written: Mapping[str, Any]) -> None:
            with out_of_sight():
                if task := tasks.get(step):
                    keys = {node: task.sources.get(node, node) for node in task.given}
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
            findings = KernelCall(task, given, real, draws, self._plan).findings()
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
