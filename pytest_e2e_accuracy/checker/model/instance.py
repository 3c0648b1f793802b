"""A copy of a model that can be called, and everything that can be observed of a call."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model import quantised
from pytest_e2e_accuracy.checker.model.call import Call
from pytest_e2e_accuracy.checker.model.copying import attached_copies, copy_inputs
from pytest_e2e_accuracy.checker.model.held import Held
from pytest_e2e_accuracy.checker.model.mixed import named_weights
from pytest_e2e_accuracy.checker.model.precision import Precision
from pytest_e2e_accuracy.checker.model.tensors import (
    closed_places,
    dense,
    fingerprints,
    named_tensors,
    named_values,
    unchanged,
)
from pytest_e2e_accuracy.checker.model.traits import Traits, traits_of
from pytest_e2e_accuracy.checker.model.user_hooks import PythonState, changes
from pytest_e2e_accuracy.checker.model.weight_steps import take_steps
from pytest_e2e_accuracy.checker.reference.widened import Widened
from pytest_e2e_accuracy.suites.workload import Inputs
from pytest_e2e_accuracy.torch_compat import precompiled

THINNING = 7
"""Odd, so that it is in step with no kernel's tiles."""


class Observed(NamedTuple):
    kind: str
    value: Tensor
    traits: Traits | None = None
    """Of an output."""


Observation = dict[str, Observed]


@dataclass
class Instance:
    """A private copy of the model, on a device and in a precision."""

    module: nn.Module
    device: torch.device
    precision: Precision
    narrow: Callable[[str], torch.dtype]
    """By a weight's name, its dtype in the case, which a float64 run has only widened."""
    step: int = 0
    """How often the weights have been changed."""
    forward: Callable[..., Any] | None = None
    """Stands in for `module`, as its compiled form does."""
    between_calls: Callable[..., None] | None = None
    python_state: PythonState | None = None
    closed: list[str] = field(default_factory=list, init=False)
    """The places in the last result that could not be looked into."""
    held: Held | None = field(default=None, init=False)
    """Gets each call's outputs and inputs."""
    _initial_fingerprints: dict[str, int | None] | None = field(default=None, init=False)
    _calls_made: int = field(default=0, init=False)

    def note_weights(self) -> None:
        """Call this once they are in place. Those that then change become keys."""
        if self._initial_fingerprints is None:
            self._initial_fingerprints = {**_fingerprints(self.module)}

    def run(
        self,
        call: Call,
        around_forward: AbstractContextManager[Any] | None = None,
        before_backward: Callable[[Inputs], None] = lambda inputs: None,
        accumulates: bool = False,
    ) -> Observation:
        """The result's tensors are the live ones: copy them before the next call."""
        self._calls_made += 1
        if self.python_state and self._calls_made == 1:
            self.python_state.set_back()
        if call.step > self.step:
            self.step_to(call.step)
        if self.between_calls and self._calls_made > 1:
            seed_everything(call.seed)
            self.between_calls(self.module, self._calls_made, self.precision.cast, self.device)
        state_before = self._state()
        if not accumulates:
            self.module.zero_grad(set_to_none=True)
        _cut_history(self.module)
        leaves = copy_inputs(call.inputs, self.device, self.precision.cast)
        for _, leaf in named_tensors(leaves) if call.training and call.input_gradients else ():
            leaf.requires_grad_(leaf.is_floating_point() and not quantised.is_quantised(leaf))
        seed_everything(call.seed)
        uncompiled = precompiled.ignored() if self.forward is None else nullcontext()
        with torch.set_grad_enabled(call.training), uncompiled:
            # A model may change an input in place, which autograd forbids for a leaf.
            inputs = attached_copies(leaves)
            with self.precision.autocasting(self.device), around_forward or nullcontext():
                returned = call_with(self.module if self.forward is None else self.forward, inputs)
            outputs = named_outputs(returned)
            roots = {key: output for key, output in outputs.items() if output.requires_grad}
            if call.training and roots:
                cotangents = [call.cotangent(key, output) for key, output in roots.items()]
                before_backward(inputs)
                _backward(list(roots.values()), cotangents)
        self.closed = list(closed_places(returned, _prefix(returned)))
        state = named_weights(self.module)
        traits = traits_of(outputs, (*named_tensors(inputs, "input"), *state))
        if self.held:
            self.held.take({**dict(named_tensors(inputs, "input")), **outputs})
        observation: Observation = {}
        for key, kind, tensor in self._observables(call, outputs, leaves, inputs):
            unique = f"{kind}:{key}" if key in observation else key
            observation[unique] = Observed(kind, dense(tensor.detach()), traits.get(unique))
        for key, change in changes(state_before, self._state()).items():
            observation[key] = Observed("state", change)
        return observation

    def step_to(self, step: int) -> None:
        """A weight that the model itself has changed stays a key."""
        module, initial = self.module, self._initial_fingerprints or {}
        intact = {k for k, value in _fingerprints(module).items() if initial.get(k) == value}
        for name, weight in named_weights(module):
            take_steps([weight], range(self.step, step), self.narrow(name))
        now = _fingerprints(module)
        self._initial_fingerprints = {k: now[k] if k in intact else None for k in now}
        self.step = step

    def _state(self) -> dict[str, Tensor]:
        return self.python_state.read(self.module) if self.python_state else {}

    def _observables(
        self, call: Call, outputs: Mapping[str, Tensor], leaves: Inputs, inputs: Inputs
    ) -> Iterator[tuple[str, str, Tensor]]:
        kind_of = getattr(type(self.module), "kind_of_output", lambda key: "output")
        for key, output in outputs.items():
            yield key, kind_of(key), output
        for key, leaf in (*named_tensors(leaves, "input"), *self.module.named_parameters()):
            if leaf.grad is not None:
                yield f"{key}.grad", "gradient", leaf.grad
        for key, buffer in self.module.named_buffers():
            yield key, "buffer", buffer
        originals = dict(named_tensors(call.inputs, "input"))
        for key, tensor in named_tensors(inputs, "input"):
            if key not in originals or not unchanged(tensor, originals[key]):
                yield key, "input", tensor
        now, before = _fingerprints(self.module), self._initial_fingerprints or {}
        for key, parameter in self.module.named_parameters():
            if now.get(key) != before.get(key):
                yield key, "parameter", parameter


@runs_their_code
def on_host(observation: Observation) -> Observation:
    return {k: o._replace(value=o.value.to("cpu", copy=True)) for k, o in observation.items()}


def thinned(observation: Observation) -> Observation:
    """With part of each large gradient. Three whole sets would keep cases waiting for the host."""
    return {
        key: seen._replace(value=seen.value[:, ::THINNING])
        if seen.kind == "gradient" and _is_worth_thinning(seen.value)
        else seen
        for key, seen in observation.items()
    }


def _is_worth_thinning(gradient: Tensor) -> bool:
    return gradient.ndim > 1 and gradient.numel() > 2**18


def _fingerprints(module: nn.Module) -> dict[str, int]:
    weights = module.named_parameters()
    return fingerprints({k: dense(w.detach()) for k, w in weights if not isinstance(w, Widened)})


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def _cut_history(module: nn.Module) -> None:
    """State that the last call computed must not lead backward into that call's freed graph."""
    for submodule in module.modules():
        buffers = submodule.named_buffers(recurse=False, remove_duplicate=False)
        for name, value in (*vars(submodule).items(), *buffers):
            if isinstance(value, Tensor) and value.grad_fn is not None:
                setattr(submodule, name, value.detach())


@runs_their_code
def call_with(model: Callable[..., Any], inputs: Inputs) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


@runs_their_code
def _backward(roots: list[Tensor], cotangents: list[Tensor]) -> None:
    torch.autograd.backward(roots, cotangents)


def named_outputs(returned: object) -> dict[str, Tensor]:
    return {
        key or "output": value if isinstance(value, Tensor) else _number(value)
        for key, value in named_values(returned, _prefix(returned))
    }


def _prefix(returned: object) -> str:
    has_names = isinstance(returned, Mapping) or not isinstance(returned, Tensor | Sequence)
    return "" if has_names or hasattr(returned, "_fields") else "output"


def _number(value: bool | int | float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
