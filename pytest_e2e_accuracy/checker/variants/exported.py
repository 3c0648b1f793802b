"""The model as `torch.export` traces it, and as AOTInductor packages that."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.model.copying import copy_inputs
from pytest_e2e_accuracy.checker.model.instance import call_with, named_outputs
from pytest_e2e_accuracy.checker.model.tensors import distinct_tensors, map_tensors, unchanged
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan
from pytest_e2e_accuracy.suites.workload import Inputs
from pytest_e2e_accuracy.torch_compat import inductor, operators


def export(plan: Plan, *, is_packaged: bool = False) -> Plan:
    plan.require_no_hooks()
    if operators.has_forward_hooks(plan.module):
        raise NotApplicableError("hooks on the model itself would see flattened arguments")
    observation = plan.instance().run(plan.calls[0])
    changing = [
        name
        for name, buffer in plan.module.named_buffers()
        if name in observation and not unchanged(observation[name].value, buffer)
    ]
    plan = plan.with_all_calls(step=0)  # The program has its own weights.
    entry = partial(_exported, plan, changing, is_packaged)
    name = "aot_inductor" if is_packaged else "export"
    return plan.compiled(entry=entry, uses_dynamo=False).with_effect(name, _effect)


def aot_inductor(plan: Plan) -> Plan:
    return export(plan, is_packaged=True)


@runs_their_code
def _exported(
    plan: Plan, changing: list[str], is_packaged: bool, module: nn.Module, compiler: Compiler
) -> Callable[..., Any]:
    example = copy_inputs(plan.calls[0].inputs, plan.device, plan.precision.cast)
    _flatten(module, example, changing)
    with torch.no_grad(), plan.precision.autocasting(plan.device):
        program = torch.export.export(module, tuple(distinct_tensors(example)))
        run = _reloaded(program, plan.device, compiler) if is_packaged else program.module()
    compiler.tally.add("graphs")
    compiler.tally.add("calls_captured", sum(n.op == "call_function" for n in program.graph.nodes))

    def call(*args: Any, **kwargs: Any) -> Any:
        outputs, buffers = run(*distinct_tensors((args, kwargs)))
        for name, value in zip(changing, buffers, strict=True):
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, value)
        return outputs

    return call


def _reloaded(
    program: torch.export.ExportedProgram, device: torch.device, compiler: Compiler
) -> Callable[..., Any]:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "model.pt2")
        loaded = inductor.package_and_load(program, package)
        compiler.tally.add("package bytes", package.stat().st_size)
    # The casts are compiled in, and where a package is served there is no autocast.
    return torch.autocast(device.type, enabled=False)(loaded)  # type: ignore[no-any-return]


def _effect(compiled: CompiledRun) -> str:
    if not (count := compiled.tally.total("calls_captured")):
        raise NoEffectError("the exported program has no operator")
    size = compiled.tally.total("package bytes") / 2**20
    package = f" It ran from a reloaded package of {size:.1f} MiB." if size else ""
    return f"Operators in the exported program: {count}.{package}"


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
