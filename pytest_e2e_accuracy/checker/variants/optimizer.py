"""After the gradients have passed, a compiled optimizer that all three runs feed alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS
from pytest_e2e_accuracy.checker.model.step import Observation, Step
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.procedure import NoEffectError, NotApplicableError, Procedure
from pytest_e2e_accuracy.suites.workload import Footprint

# Far from a real run's, so that each term moves a half-precision weight by more than rounding
# does, and no squared gradient underflows. The gradients are fixed, so nothing can diverge.
_SETTINGS: dict[str, Any] = {"lr": 0.25, "betas": (0.7, 0.9), "eps": 0.25, "weight_decay": 0.5}
_LARGEST_GRADIENT = 32
_STATE = ("exp_avg", "exp_avg_sq")


class Optimizer(Procedure):
    def footprint(self, plain: Footprint) -> Footprint:
        # Weights, gradients, two moments and a temporary, where a plain case has the first two.
        return replace(plain, parameters=plain.parameters * 5 // 2)

    def sequel(self, subject: Subject, compiled: CompiledRun) -> tuple[Procedure, Subject]:
        weights = {
            name: parameter
            for name, parameter in subject.module.named_parameters()
            if all(f"{name}.grad" in observation for observation in compiled.observations)
        }
        if not weights:
            raise NotApplicableError("no weight of the model has a gradient")
        steps = [
            Step(_gradients(observation, weights), training=False, seed=step.seed)
            for step, observation in zip(subject.steps, compiled.observations, strict=True)
        ]
        # Under autocast, the weights and so the optimizer are in float32.
        precision = PRECISIONS["float32"] if subject.precision.autocast else subject.precision
        devices = subject.device, subject.reference_device
        stepper = Subject(_Stepper(weights), steps, precision, *devices, notes=subject.notes)
        return _OptimizerStep(self.case), stepper


class _OptimizerStep(Procedure):
    def rehearse(self, subject: Subject) -> None:
        subject.instance().run(subject.steps[0])

    def compile(self, module: nn.Module, backend: Backend) -> Callable[..., Any]:
        vars(module)["step"] = torch.compile(module.step, backend=backend)  # type: ignore[arg-type]
        return module

    def effect(self, compiled: CompiledRun) -> str:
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
