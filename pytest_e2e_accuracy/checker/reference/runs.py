"""The runs that one compiled call is judged against, each made when it is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.hardware.allocator import is_out_of_memory
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.model.precision import FLOAT64
from pytest_e2e_accuracy.checker.model.step import Observation
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.model.tensors import is_large, named_tensors
from pytest_e2e_accuracy.checker.randomness.tape import ReplayError, Tape
from pytest_e2e_accuracy.checker.reference.float64 import everything_in_float64
from pytest_e2e_accuracy.checker.reference.rounding import random_rounding


class NoReferenceError(Exception):
    """The model does not run in float64. The cause is chained."""


@dataclass
class ReferenceRuns:
    subject: Subject
    tapes: Sequence[Tape]
    call: int

    def value(self, observation: Observation, key: str) -> Tensor | None:
        """A run reports an input or a parameter only if it has changed it."""
        return observation[key].value if key in observation else self.initial.get(key)

    @cached_property
    def buffers(self) -> dict[str, Tensor]:
        return dict(self.subject.module.named_buffers())

    @cached_property
    def initial(self) -> dict[str, Tensor]:
        inputs = named_tensors(self.subject.steps[self.call].inputs, "input")
        return {k: v.detach() for k, v in (*inputs, *self.subject.module.named_parameters())}

    def reference(self) -> Observation:
        subject, first_error = self.subject, None
        if any(map(is_large, subject.module.parameters())):
            try:
                return self._in_float64(subject.reference_device, widen=True, lean=True)
            except Exception as error:  # The model may change its weights, or take their address.
                if is_out_of_memory(error):
                    raise
        # Some devices lack single float64 operators, and some models reinterpret float32 bits.
        for widen in (True, False):
            for device in dict.fromkeys((subject.reference_device, CPU)):
                try:
                    observation = self._in_float64(device, widen=widen)
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    first_error = first_error or error
                else:
                    subject.reference_device = device
                    return observation
        raise NoReferenceError from first_error

    def _in_float64(self, device: torch.device, *, widen: bool, lean: bool = False) -> Observation:
        subject = self.subject
        weights = subject.weights.wide(subject.module, device) if lean else None
        instance = subject.instance(FLOAT64, device, weights)
        arithmetic = everything_in_float64() if widen else None
        return subject.observe(self.call, self.tapes, "reference", instance, arithmetic)

    def eager(self, repetition: int = 0) -> Observation:
        """Should be the same for each `repetition`, which tells the runs apart for a cache."""
        return self.subject.observe(self.call, self.tapes, "eager", self.subject.instance())

    def rounded(self, sample: int) -> Observation:
        subject = self.subject
        needs_float64 = subject.precision.compute == torch.float32
        instance = subject.instance(device=subject.reference_device if needs_float64 else None)
        arithmetic = random_rounding(subject.precision, seed=sample)
        try:
            return subject.observe(self.call, self.tapes, "rounded", instance, arithmetic)
        except (RuntimeError, ValueError, AssertionError, ReplayError) as error:
            if is_out_of_memory(error):
                raise
            return {}  # Noise can trip a model's own checks. Fewer samples only tighten the bound.
