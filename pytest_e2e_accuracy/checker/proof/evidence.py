"""The figures behind a place, as text for a failed attempt's folder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import Tensor, fx

from pytest_e2e_accuracy.checker.proof.kernel_plan import Task
from pytest_e2e_accuracy.result import Finding


def of_kernel(task: Task, findings: Mapping[fx.Node, Finding]) -> Iterator[str]:
    yield f"# {' and '.join(step.name for step in task.steps)}"
    yield from of_keys({node.name: finding for node, finding in findings.items()})
    for node in task.piece.nodes:
        arguments = ", ".join([*map(str, node.args), *(f"{k}={v}" for k, v in node.kwargs.items())])
        source = "given" if node in task.piece.given else f"{node.target}({arguments})"
        example = node.meta.get("val")
        layout = f": {example.dtype}{list(example.shape)}" if isinstance(example, Tensor) else ""
        yield f"{node.name}{layout} = {source}"
    yield from (step.source for step in task.steps)


def of_keys(findings: Mapping[str, Finding]) -> Iterator[str]:
    for key, each in findings.items():
        figures = f"{each.scope} error {each.error}, allowed {each.allowed}"
        yield f"{key}: {each.verdict}, {figures} {each.note}".rstrip()
