"""The variants that are settings of Inductor."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan
from pytest_e2e_accuracy.torch_compat import configs, inductor


def freezing(plan: Plan) -> Plan:
    if not plan.module.state_dict():
        raise NotApplicableError("the model has no weights to freeze")
    return _switched_on(plan, "freezing").with_effect("freezing", _frozen)


def max_autotune(plan: Plan) -> Plan:
    with FlopCounterMode(display=False) as products:
        plan.instance().run(plan.calls[0])
    if not products.get_total_flops():
        raise NotApplicableError("the model has no matrix product or convolution")
    # Inductor's C++ templates take a product only if its weight is a constant.
    constants = ["freezing"] if plan.device.type == "cpu" else []
    plan = _switched_on(plan, "max_autotune", "coordinate_descent_tuning", *constants)
    return plan.with_watcher(_counting_choices).with_effect("max_autotune", _tuned)


def cpp_wrapper(plan: Plan) -> Plan:
    return _switched_on(plan, "cpp_wrapper").with_effect("cpp_wrapper", _called_from_cpp)


def cudagraphs(plan: Plan) -> Plan:
    plan = _switched_on(plan, "triton.cudagraphs").with_watcher(_counting_replays)
    return plan.with_effect("cudagraphs", _replayed)


def within_their_contracts(plan: Plan) -> Plan:
    """However these modes were asked for, they promise less than a plain compilation does."""
    if plan.compilation.freezes_weights and not plan.calls[0].training:
        plan = plan.with_all_calls(step=0)
    return replace(plan, accumulates=False) if plan.compilation.reuses_memory(plan.device) else plan


def _switched_on(plan: Plan, *keys: str) -> Plan:
    return plan.with_settings({configs.of_inductor(key): True for key in keys})


def _counting_choices(plan: Plan, compiler: Compiler) -> AbstractContextManager[Any]:
    return inductor.watch_autotuning(lambda count: compiler.while_compiling.update(tuned=count > 1))


@runs_their_code
def _counting_replays(plan: Plan, compiler: Compiler) -> AbstractContextManager[Any]:
    replay = torch.cuda.CUDAGraph.replay

    def counted(graph: torch.cuda.CUDAGraph) -> None:
        compiler.tally.add("replays")
        replay(graph)

    return mock.patch.object(torch.cuda.CUDAGraph, "replay", counted)


def _frozen(compiled: CompiledRun) -> str:
    if not (count := sum(map(inductor.frozen_weights, compiled.code))):
        raise NoEffectError("no weight became a constant of the generated code")
    return f"Frozen weights in the generated code: {count}."


def _tuned(compiled: CompiledRun) -> str:
    if not (tuned := compiled.tally.total("tuned")):
        raise NoEffectError("no product or convolution had more than one kernel to choose from")
    won = sum(map(inductor.template_kernels, compiled.code))
    return f"Operators tuned: {tuned}. Generated kernels that beat the library's: {won}."


def _called_from_cpp(compiled: CompiledRun) -> str:
    if not (count := sum(map(inductor.has_cpp_wrapper, compiled.code))):
        raise NoEffectError("Python calls the generated kernels")
    return f"Graphs whose kernels are called from C++: {count} of {len(compiled.code)}."


def _replayed(compiled: CompiledRun) -> str:
    """The first call warms up, and the second is recorded."""
    if not (count := sum(counts["replays"] for counts in compiled.tally.by_call[2:3])):
        raise NoEffectError("no CUDA graph was replayed; TORCH_LOGS=cudagraphs says why")
    return f"CUDA graphs replayed in the third call: {count}."
