"""A model made ready for checking, and its uncompiled runs."""

from __future__ import annotations

import copy
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.hardware.allocator import is_out_of_memory
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.model.copying import copy_inputs, copy_module
from pytest_e2e_accuracy.checker.model.fresh_inputs import fresh_inputs
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS, Precision
from pytest_e2e_accuracy.checker.model.shared_weights import SharedWeights
from pytest_e2e_accuracy.checker.model.step import Instance, Observation, Step, call_with, unchanged
from pytest_e2e_accuracy.checker.randomness.player import Player
from pytest_e2e_accuracy.checker.randomness.recorder import Recorder
from pytest_e2e_accuracy.checker.randomness.tape import Tape
from pytest_e2e_accuracy.suites.workload import Inputs, Workload

_FLOAT16_FIRST_SCALE = 64.0
_FLOAT16_SCALES = (2.0**-6, 2.0**13)
_FLOAT16_PEAKS = (1.0, 2.0**13)
_NO_DERIVATIVE = re.compile("not differentiable|derivative|requires.grad")


@dataclass
class Subject:
    module: nn.Module
    """On the host, already rounded to the case's dtype. Every run gets its own copy."""
    steps: list[Step]
    precision: Precision
    device: torch.device
    reference_device: torch.device
    keeps_state: bool = True
    """Whether a call depends on the earlier ones, which must then run before it."""
    random_operators: set[str] = field(default_factory=set)
    attention: dict[str, set[str]] = field(default_factory=dict)
    """The fused attention kernels that each kind of run used."""
    dropouts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    weights: SharedWeights = field(default_factory=SharedWeights)

    @classmethod
    def of(
        cls, workload: Workload, case: Case, device: torch.device, reference_device: torch.device
    ) -> Subject:
        precision = PRECISIONS[case.dtype]
        second = workload.second_inputs
        if second is None:
            second = fresh_inputs(workload.inputs)
        steps = [
            Step(
                copy_inputs(inputs, CPU, precision.storage),
                case.training,
                seed=case.seed * 1000 + index,
            )
            for index, inputs in enumerate((workload.inputs, second))
        ]
        module = copy_module(_materialised(workload), CPU, precision.storage)
        return cls(module, steps, precision, device, reference_device)

    def instance(
        self,
        precision: Precision | None = None,
        device: torch.device | None = None,
        given: dict[int, Tensor] | None = None,
    ) -> Instance:
        precision, device = precision or self.precision, device or self.device
        if given is None and (precision, device) == (self.precision, self.device):
            given = self.weights.narrow(self.module, device)
        module = copy_module(self.module, device, precision.storage, given)
        instance = Instance(module, device, precision)
        instance.note_weights()
        return instance

    def rehearse(self) -> None:
        """Run eagerly, before any compiler can be blamed, and fit the steps to the model."""
        first, second = self.steps
        is_scaled = first.training and self.precision.compute == torch.float16
        scale = _FLOAT16_FIRST_SCALE if is_scaled else 1.0
        tried = set()
        while scale not in tried:
            tried.add(scale)
            first.gradient_scale = second.gradient_scale = scale
            with self.weights.on_card():
                peak = self._run_both_steps()
            scale = _better_scale(scale, peak) if is_scaled else scale
        first.gradient_scale = second.gradient_scale = min(scale, first.gradient_scale)

    def add_step(self, inputs: Inputs) -> None:
        """One more call, like the last but for its inputs and seed."""
        last = self.steps[-1]
        step = last.reseeded(last.seed + 1)
        step.inputs = copy_inputs(inputs, CPU, self.precision.storage)
        self.steps.append(step)

    def try_step(self, inputs: Inputs) -> bool:
        """Add a call, unless eager refuses its inputs or makes more NaNs of them than before."""
        self.add_step(inputs)
        instance = self.instance()
        try:
            before, after = (_not_finite(instance.run(step)) for step in self.steps[-2:])
            accepted = after <= before
        except Exception as error:
            if is_out_of_memory(error):
                raise
            accepted = False
        if not accepted:
            self.steps.pop()
        return accepted

    def observe(
        self,
        call: int,
        tapes: Sequence[Tape],
        role: str,
        instance: Instance,
        arithmetic: AbstractContextManager[Any] | None = None,
    ) -> Observation:
        """Run up to `call`, counted from 0, with the compiled run's random numbers."""
        with arithmetic or nullcontext():
            for index in range(0 if self.keeps_state else call, call + 1):
                observation: Observation = {}  # Frees the last call's tensors first.
                with Player(tapes[index]) as player:
                    dropout = player.forward_context(has_dropout=bool(self.random_operators))
                    observation = instance.run(self.steps[index], dropout)
                player.finish()
        self.attention.setdefault(role, set()).update(player.attention_kernels)
        self.dropouts.clear()
        self.dropouts.update(player.dropouts)
        return observation

    def _run_both_steps(self) -> float:
        """Returns the largest gradient. Gives up what is our addition, where eager refuses it."""
        first, second = self.steps
        instance, peaks = self.instance(), []
        try:
            for step in self.steps:
                recorder = Recorder()
                observation: Observation = {}  # Frees the last call's tensors first.
                observation = instance.run(step, recorder)
                peaks.append(_gradient_peak(observation))
                self.random_operators |= recorder.operators
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if first.training and first.input_gradients and _NO_DERIVATIVE.search(str(error)):
                # A float input may be a mask, a weight or a target.
                first.input_gradients = second.input_gradients = False
                self.notes.append("The inputs' gradients are not checked: eager has none.")
            elif peaks and second.inputs is not first.inputs:
                second.inputs = first.inputs
                self.notes.append("The second call repeats the inputs: eager refuses others.")
            else:
                raise
        else:
            after_first = {k: v for k, (kind, v) in observation.items() if kind != "gradient"}
            del instance, observation
            alone = self.instance().run(second, Recorder())
            self.keeps_state = not all(
                key in alone and unchanged(value, alone[key].value)
                for key, value in after_first.items()
            )
            return max(peaks)
        return self._run_both_steps()


def _not_finite(observation: Observation) -> set[str]:
    return {key for key, (_, value) in observation.items() if not value.isfinite().all()}


def _gradient_peak(observation: Observation) -> float:
    gradients = (value for kind, value in observation.values() if kind == "gradient")
    peaks = [gradient.abs().max().float() for gradient in gradients if gradient.numel()]
    return float(torch.stack(peaks).max().nan_to_num(math.inf, math.inf)) if peaks else 0.0


def _better_scale(scale: float, peak: float) -> float:
    """Keeps float16 gradients clear of underflow and overflow, as a gradient scaler would."""
    if peak > _FLOAT16_PEAKS[1]:
        return max(scale / 16, _FLOAT16_SCALES[0])
    if 0 < peak < _FLOAT16_PEAKS[0]:
        return min(scale * 2.0 ** math.ceil(math.log2(16 / peak)), _FLOAT16_SCALES[1])
    return scale


def _materialised(workload: Workload) -> nn.Module:
    """A lazy module gets its parameters in its first call."""
    if not any(map(nn.parameter.is_lazy, workload.module.state_dict(keep_vars=True).values())):
        return workload.module
    module, inputs = copy.deepcopy((workload.module, workload.inputs))
    with torch.no_grad():
        call_with(module, inputs)
    return module
