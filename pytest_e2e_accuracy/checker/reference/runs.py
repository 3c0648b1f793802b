"""The runs that one compiled call is judged against, each made when it is asked for."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.model.instance import Instance, Observation
from pytest_e2e_accuracy.checker.model.mixed import named_weights
from pytest_e2e_accuracy.checker.model.precision import FLOAT64
from pytest_e2e_accuracy.checker.model.tensors import dense, is_large, named_tensors
from pytest_e2e_accuracy.checker.model.traits import DropoutThatCopies
from pytest_e2e_accuracy.checker.model.weight_steps import take_steps
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.randomness.replaying import replay
from pytest_e2e_accuracy.checker.randomness.tape import ReplayError, Tape
from pytest_e2e_accuracy.checker.randomness.torch_state import float32_products
from pytest_e2e_accuracy.checker.reference.float64 import everything_in_float64
from pytest_e2e_accuracy.checker.reference.quantised import uses_torchao
from pytest_e2e_accuracy.checker.reference.rounding import random_rounding


class NoReferenceError(Exception):
    """The model does not run in float64. The cause is chained."""


@dataclass
class Remarks:
    """What a check's uncompiled runs turned out to do."""

    reference_device: torch.device
    attention: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The fused attention kernels that each kind of run used."""
    dropouts: Counter[str] = field(default_factory=Counter)
    kept_casts: bool = False
    """The float64 run worked only with the model's own casts to narrower types left in."""
    narrowed: dict[str, torch.dtype] = field(default_factory=dict)
    """The operators that have no float64, and what each ran in."""


class _Way(NamedTuple):
    device: torch.device
    lean: bool = False
    narrows: bool = False
    widens: bool = True


@dataclass
class ReferenceRuns:
    plan: Plan
    tapes: Sequence[Tape]
    call: int
    remarks: Remarks

    def value(self, observation: Observation, key: str) -> Tensor | None:
        """A run reports an input or a parameter only if it has changed it."""
        if key in observation:
            return observation[key].value
        return None if key in self.buffers else self.initial(key)

    @cached_property
    def buffers(self) -> set[str]:
        return {key for key, _ in self.plan.module.named_buffers()}

    def initial(self, key: str) -> Tensor | None:
        """What an input, a parameter or a buffer is, if no call has changed it."""
        inputs = dict(named_tensors(self.plan.calls[self.call].inputs, "input"))
        if (weight := self._weights.get(key)) is None:
            return dense(inputs[key]) if key in inputs else None
        if step := self.plan.calls[self.call].step:
            weight = copy.deepcopy(weight)
            take_steps([weight], range(step), self.plan.dtype_of(key))
        return dense(weight.detach())

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        return dict(named_weights(self.plan.module))

    @cached_property
    def _step(self) -> int:
        return self.plan.first_step(self.call)

    def float64(self) -> Observation:
        plan, remarks, first_error = self.plan, self.remarks, None
        devices = list(dict.fromkeys((remarks.reference_device, CPU)))
        # A model may change its weights, and so need real ones. Some devices lack single float64
        # operators. Some models reinterpret float32 bits.
        may_be_lean = any(map(is_large, plan.module.parameters())) and not plan.between_calls
        leanest_first = (True, False)[not may_be_lean :]
        ways = [_Way(devices[0], lean=True)] * may_be_lean + [_Way(device) for device in devices]
        narrowing = [_Way(devices[0], lean, narrows=True) for lean in leanest_first]
        ways = narrowing if remarks.narrowed else ways + narrowing
        for device, lean, narrows, widen in (*ways, *(_Way(d, widens=False) for d in devices)):
            if widen and not plan.bears_modes:
                continue
            narrowed: dict[str, torch.dtype] = {}
            try:
                weights = plan.weights.wide(plan.module, device, self._step) if lean else None
                # A model that only calls torchao's functions gets this once the plain ways fail.
                for_torchao = narrows or uses_torchao(plan.module)
                wide = everything_in_float64(narrowed if narrows else None, for_torchao=for_torchao)
                arithmetic = wide if widen else None
                instance = plan.instance(FLOAT64, device, weights, step=self._step)
                with float32_products(tf32=False):  # For what cannot be widened.
                    observation = self._observe("reference", instance, arithmetic)
            except Exception as error:
                if is_trouble(error):
                    raise
                first_error = first_error or (None if lean else error)
            else:
                remarks.reference_device = device
                remarks.narrowed |= narrowed
                remarks.kept_casts |= plan.bears_modes and not widen
                return observation
        raise NoReferenceError from first_error

    def eager(self) -> Observation:
        return self._observe("eager", self.plan.instance(step=self._step))

    @cached_property
    def sure_aliases(self) -> dict[str, set[str]]:
        observation = self._observe("", self.plan.instance(step=self._step), DropoutThatCopies())
        return {key: seen.traits.aliases for key, seen in observation.items() if seen.traits}

    def rounded(
        self, sample: int, reorders_sums: bool = False, errs_alike: bool = False
    ) -> Observation:
        plan = self.plan
        if not plan.bears_modes:
            return {}
        needs_float64 = torch.float32 in plan.precision.rounded
        device = self.remarks.reference_device if needs_float64 else None
        instance = plan.instance(device=device, step=self._step)
        try:
            noise = random_rounding(plan.precision, sample, reorders_sums, errs_alike)
            return self._observe("", instance, noise)
        except (RuntimeError, ValueError, AssertionError, ReplayError) as error:
            if is_trouble(error):
                raise
            return {}  # Noise can trip a model's own checks. Fewer samples only tighten the bound.

    def _observe(
        self, run: str, instance: Instance, arithmetic: AbstractContextManager[Any] | None = None
    ) -> Observation:
        with arithmetic or nullcontext():
            observation, player = replay(self.plan, self.tapes, self.call, instance)
        if run:
            self.remarks.attention[run] |= player.attention_kernels
            self.remarks.dropouts = player.dropouts
        return self.plan.judged_part(observation, self.call)
