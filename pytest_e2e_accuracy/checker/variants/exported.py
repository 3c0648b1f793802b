"""The model as `torch.export` traces it, and as AOTInductor packages that."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun, Compiler
from pytest_e2e_accuracy.checker.model.copying import copy_inputs
from pytest_e2e_accuracy.checker.model.step import call_with, named_outputs, unchanged
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.model.tensors import distinct_tensors, map_tensors
from pytest_e2e_accuracy.checker.procedure import NoEffectError, NotApplicableError, Procedure
from pytest_e2e_accuracy.suites.workload import Inputs
from pytest_e2e_accuracy.torch_compat import inductor, operators


class Export(Procedure):
    uses_dynamo = False
    _subject: Subject
    _changing_buffers: list[str]
    _operators = 0

    def rehearse(self, subject: Subject) -> None:
        if operators.has_forward_hooks(subject.module):
            raise NotApplicableError("hooks on the model itself would see flattened arguments")
        subject.rehearse()
        self._subject = subject
        observation = subject.instance().run(subject.steps[0])
        self._changing_buffers = [
            name
            for name, buffer in subject.module.named_buffers()
            if name in observation and not unchanged(observation[name].value, buffer)
        ]

    def run(self, compiler: Compiler, subject: Subject) -> CompiledRun:
        compiled = compiler.run(subject)
        counts = {**compiled.counts, "graphs": 1, "calls_captured": self._operators}
        return replace(compiled, counts=counts)

    def compile(self, module: nn.Module, backend: Backend) -> Callable[..., Any]:
        subject, names = self._subject, self._changing_buffers
        example = copy_inputs(subject.steps[0].inputs, subject.device, subject.precision.storage)
        _flatten(module.eval(), example, names)
        with torch.no_grad(), subject.precision.autocasting(subject.device):
            program = torch.export.export(module, tuple(distinct_tensors(example)))
            self._operators = sum(node.op == "call_function" for node in program.graph.nodes)
            run = self._runnable(program)

        def call(*args: Any, **kwargs: Any) -> Any:
            outputs, buffers = run(*distinct_tensors((args, kwargs)))
            for name, value in zip(names, buffers, strict=True):
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, value)
            return outputs

        return call

    def _runnable(self, program: torch.export.ExportedProgram) -> Callable[..., Any]:
        return program.module()

    def effect(self, compiled: CompiledRun) -> str:
        if not self._operators:
            raise NoEffectError("the exported program has no operator")
        return f"Operators in the exported program: {self._operators}."


class AotInductor(Export):
    _package_bytes = 0

    def _runnable(self, program: torch.export.ExportedProgram) -> Callable[..., Any]:
        with tempfile.TemporaryDirectory() as folder:
            package = Path(folder, "model.pt2")
            loaded = inductor.package_and_load(program, package)
            self._package_bytes = package.stat().st_size

        def run(*tensors: Tensor) -> Any:
            # The casts are compiled in, and where a package is served there is no autocast.
            with torch.autocast(self._subject.device.type, enabled=False):
                return loaded(*tensors)

        return run

    def effect(self, compiled: CompiledRun) -> str:
        size = f"{self._package_bytes / 2**20:.1f} MiB"
        return f"{super().effect(compiled)} It ran from a reloaded package of {size}."


def _flatten(model: nn.Module, example: Inputs, buffers: list[str]) -> None:
    """Export takes and returns only what it knows how to flatten, and a package hides its state.

    In place, since export treats the root module unlike the others.
    """
    forward = model.forward

    def flat_forward(*tensors: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
        outputs = named_outputs(call_with(forward, _refilled(example, tensors)))
        return outputs, [model.get_buffer(name).clone() for name in buffers]

    model.forward = flat_forward


def _refilled(example: Inputs, tensors: tuple[Tensor, ...]) -> Inputs:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), example)
