"""The variants that are settings of Inductor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun, Compiler
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.procedure import NoEffectError, NotApplicableError, Procedure
from pytest_e2e_accuracy.torch_compat import inductor


class Freezing(Procedure):
    def rehearse(self, subject: Subject) -> None:
        if not subject.module.state_dict():
            raise NotApplicableError("the model has no weights to freeze")
        subject.rehearse()

    def settings(self) -> Mapping[str, Any]:
        return {"freezing": True}

    def effect(self, compiled: CompiledRun) -> str:
        if not (count := sum(map(inductor.frozen_weights, compiled.code))):
            raise NoEffectError("no weight became a constant of the generated code")
        return f"Frozen weights in the generated code: {count}."


class MaxAutotune(Procedure):
    _contests: list[int]
    """How many candidates there were for each product or convolution."""

    def rehearse(self, subject: Subject) -> None:
        subject.rehearse()
        with FlopCounterMode(display=False) as products:
            subject.instance().run(subject.steps[0])
        if not products.get_total_flops():
            raise NotApplicableError("the model has no matrix product or convolution")

    def settings(self) -> Mapping[str, Any]:
        # Inductor's C++ templates take a product only if its weight is a constant.
        freezing = {"freezing": True} if self.case.device == "cpu" else {}
        return {"max_autotune": True, "coordinate_descent_tuning": True, **freezing}

    def run(self, compiler: Compiler, subject: Subject) -> CompiledRun:
        self._contests = []
        with inductor.watch_autotuning(self._contests.append):
            return compiler.run(subject)

    def effect(self, compiled: CompiledRun) -> str:
        if not (tuned := sum(candidates > 1 for candidates in self._contests)):
            raise NoEffectError("no product or convolution had more than one kernel to choose from")
        won = sum(map(inductor.template_kernels, compiled.code))
        return f"Operators tuned: {tuned}. Generated kernels that beat the library's: {won}."


class CppWrapper(Procedure):
    def settings(self) -> Mapping[str, Any]:
        return {"cpp_wrapper": True}

    def effect(self, compiled: CompiledRun) -> str:
        if not (count := sum(map(inductor.has_cpp_wrapper, compiled.code))):
            raise NoEffectError("Python calls the generated kernels")
        return f"Graphs whose kernels are called from C++: {count} of {len(compiled.code)}."


class CudaGraphs(Procedure):
    """The first call warms up, the second is recorded, and the third is only replayed."""

    repeats_draws = True
    _replays = 0
    """In the latest call."""

    def rehearse(self, subject: Subject) -> None:
        subject.rehearse()
        subject.add_step(subject.steps[0].inputs)

    def settings(self) -> Mapping[str, Any]:
        return {"triton.cudagraphs": True}

    def run(self, compiler: Compiler, subject: Subject) -> CompiledRun:
        replay = torch.cuda.CUDAGraph.replay

        def counted(graph: torch.cuda.CUDAGraph) -> None:
            self._replays += 1
            replay(graph)

        with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
            return compiler.run(subject)

    def compile(self, module: nn.Module, backend: Backend) -> Callable[..., Any]:
        compiled = super().compile(module, backend)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._replays = 0
            torch.compiler.cudagraph_mark_step_begin()
            return compiled(*args, **kwargs)

        return call

    def effect(self, compiled: CompiledRun) -> str:
        if not self._replays:
            raise NoEffectError("no CUDA graph was replayed; TORCH_LOGS=cudagraphs says why")
        return f"CUDA graphs replayed in the third call: {self._replays}."
