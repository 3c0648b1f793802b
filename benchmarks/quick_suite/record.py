"""Given to `--e2e-import`, it writes down the operators and patterns that each case reaches.

They go to the folder that `E2E_COVERAGE` names, a file for each case.
"""

from __future__ import annotations

import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._inductor.graph import GraphLowering

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.suites import huggingface
from pytest_e2e_accuracy.suites.workload import Workload
from pytest_e2e_accuracy.torch_compat.inductor import watch_transformations

_build, _run_node = huggingface.build, GraphLowering.run_node
_watching = ExitStack()


def build(case: Case) -> Workload:
    folder = Path(os.environ["E2E_COVERAGE"])
    folder.mkdir(parents=True, exist_ok=True)

    @cache
    def note(kind: str, name: str) -> None:
        if kind in ("operator", "pattern"):
            with (folder / f"{os.getpid()}.tsv").open("a", encoding="utf-8") as file:
                print(case.model, kind, name, sep="\t", file=file)

    def run_node(lowering: GraphLowering, node: torch.fx.Node) -> Any:
        if isinstance(node.target, torch._ops.OpOverload):
            note("operator", str(node.target))
        return _run_node(lowering, node)

    def stop(kind: str, error: Exception) -> None:
        raise error

    _watching.close()
    GraphLowering.run_node = run_node
    _watching.enter_context(watch_transformations(note, stop))
    return _build(case)


huggingface.build = build
