"""After the gradients have passed, a compiled optimizer that all three runs feed alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.model.call import Call
from pytest_e2e_accuracy.checker.model.instance import Observation
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan

# Far from a real run's, so that each term moves a half-precision weight by more than rounding
# does, and no squared gradient underflows. The gradients are fixed, so nothing can diverge.
_SETTINGS: dict[str, Any] = {"lr": 0.25, "betas": (0.7, 0.9), "eps": 0.25, "weight_decay": 0.5}
_LARGEST_GRADIENT = 32
_STATE = ("exp_avg", "exp_avg_sq")


def optimizer(plan: Plan) -> Plan:
    return replace(plan, follow_up=_plan_of_the_step)


def _plan_of_the_step(compiled: CompiledRun) -> Plan:
    plan, observations = compiled.plan, compiled.observations[:2]
    weights = {
        name: parameter
        for name, parameter in plan.module.named_parameters()
        if all(f"{name}.grad" in observation for observation in observations)
    }
    if not weights:
        raise NotApplicableError("optimizer does not apply: no weight of the model has a gradient")
    calls = tuple(
        Call(_gradients(observation, weights), training=False, seed=call.seed)
        for call, observation in zip(plan.calls, observations, strict=False)
    )
    # Under autocast and TF32, the weights and so the optimizer are in float32.
    is_float32 = plan.precision.autocast or plan.precision.tf32
    precision = PRECISIONS["float32"] if is_float32 else plan.precision
    # The step has graph breaks of its own, which `fullgraph` would refuse.
    compilation = replace(plan.compilation, arguments={}, edits=(), entry=_compiled_step)
    devices = plan.device, plan.reference_device
    step = Plan(_Stepper(weights), calls, precision, *devices, compilation, plan.tolerance)
    step.instance().run(calls[0])
    return step.with_effect("optimizer", _effect)


def _compiled_step(module: nn.Module, compiler: Compiler) -> Callable[..., Any]:
    vars(module)["step"] = compiler.compile(_Stepper.step)
    return module


def _effect(compiled: CompiledRun) -> str:
    names = (name for graph in compiled.graphs_by_call[-1] for name in graph.operators)
    if not any("sqrt" in name for name in names):
        raise NoEffectError("Dynamo did not capture the optimizer's arithmetic")
    weights = len(compiled.observations[-1]) // (len(_STATE) + 1)
    return f"Weights that took two compiled steps of AdamW: {weights}."


class _Stepper(nn.Module):
    """Takes gradients, and returns the weights and the optimizer's state after a step."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = list(weights)
        self.weights = nn.ParameterList(weights.values())
        self.optimizer: torch.optim.Optimizer | None = None

    @runs_their_code
    def forward(self, *gradients: Tensor) -> dict[str, Tensor]:
        if self.optimizer is None:
            # Apart from the module's own, which would otherwise be reported a second time.
            copies = [weight.detach().clone().requires_grad_() for weight in self.weights]
            self.optimizer = torch.optim.AdamW(copies, **_SETTINGS)
        weights = self.optimizer.param_groups[0]["params"]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        self.step(self.optimizer)
        results = {}
        for name, weight in zip(self.names, weights, strict=True):
            results[f"{name}.updated"] = weight
            results |= {f"{name}.{key}": self.optimizer.state[weight][key] for key in _STATE}
        return results

    @staticmethod
    @runs_their_code
    def step(optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()

    @staticmethod
    def kind_of_output(key: str) -> str:
        return "update" if key.endswith(".updated") else "optimizer_state"


def _gradients(observation: Observation, weights: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    """Each times a power of two, which rounds nothing, to where half precision can square it."""
    scaled = []
    for name, weight in weights.items():
        gradient = observation[f"{name}.grad"].value.double().nan_to_num(0, 0, 0)
        peak = float(gradient.abs().max()) if gradient.numel() else 0.0
        gradient *= _LARGEST_GRADIENT / 2.0 ** math.frexp(peak)[1]
        scaled.append(torch.empty_like(weight, requires_grad=False).copy_(gradient))
    return tuple(scaled)
