"""Keeps a model's weights off the card while it is compiled, which needs only their shapes.

A parked weight keeps its identity, shape, strides and device, but has no memory. Reading it is an
error or a crash, never a wrong number, and the case then runs again without parking.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.tensors import fingerprints, is_large
from pytest_e2e_accuracy.checker.model.weight_steps import take_steps
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.torch_compat import operators

_BYTES_LOADED_PER_OPERATOR = 2**29
"""In the time that Inductor takes to compile one."""


class Parking:
    """The large weights of one copy of a model. They start parked."""

    def __init__(self, plan: Plan, turns: Turns) -> None:
        self._turns = turns
        self._originals = [weight for weight in plan.module.parameters() if is_large(weight)]
        self.weights = {
            id(weight): nn.Parameter(operators.hollow(weight, plan.device), weight.requires_grad)
            for weight in self._originals
        }
        """By the `id` of the original."""
        self._loaded: dict[int, Tensor] = {}
        self._parked = set(self.weights)
        self._fingerprints: dict[int, int | None] = {}
        self._is_off_card = True
        self.instance = plan.instance(given=self.weights, is_parked=True)

    @contextmanager
    def around_forward(self, watching: AbstractContextManager[Any]) -> Iterator[None]:
        with _BeforeEachOperator(self.resume), watching:
            yield
        self.resume()

    def resume(self) -> None:
        """Wait for a turn on the card, and load the weights."""
        if not self._is_off_card:
            return
        self._is_off_card = False  # First, since loading runs operators too.
        self._turns.begin("compiled")
        for original in self._originals:
            if (key := id(original)) in self._parked:
                self.weights[key].data = self._memory_for(original).copy_(original.detach())
                take_steps([self.weights[key]], range(self.instance.step), original.dtype)
        self._parked = set()
        self._fingerprints = self._fingerprints or {**fingerprints(self.weights)}
        self.instance.note_weights()

    def step_to(self, step: int) -> None:
        """What only the steps have changed can still be parked, and made again."""
        if step > self.instance.step:
            before = fingerprints(self.weights)
            self.instance.step_to(step)
            for key, fingerprint in fingerprints(self.weights).items():
                is_intact = before[key] == self._fingerprints[key]
                self._fingerprints[key] = fingerprint if is_intact else None

    def park(self, graph_inputs: Iterable[object], operator_count: int) -> None:
        """For the compilation of one graph, unless that is over before the weights were back."""
        size = sum(weight.nbytes for weight in self._originals)
        if self._is_off_card or operator_count * _BYTES_LOADED_PER_OPERATOR < size:
            return
        # A compiler would see that a view has lost its storage. And loading a weight again would
        # undo what the model, or a stray write, has done to it.
        viewed = {
            value.untyped_storage().data_ptr()
            for value in graph_inputs
            if type(value) is Tensor and value.layout == torch.strided
        }
        for key, fingerprint in fingerprints(self.weights).items():
            weight, memory = self.weights[key], self._loaded[key]
            is_intact = fingerprint == self._fingerprints[key] and weight.is_set_to(memory)
            if is_intact and memory.data_ptr() not in viewed:
                weight.data = operators.hollow(weight, weight.device)
                memory.untyped_storage().resize_(0)
                self._parked.add(key)
        self._is_off_card = True
        self._turns.leave()

    def close(self) -> None:
        """Dynamo's caches may hold on to the model for as long as they hold its code."""
        self.instance.module.zero_grad()
        for memory in self._loaded.values():
            memory.untyped_storage().resize_(0)

    def _memory_for(self, original: Tensor) -> Tensor:
        """The same storage each time, since backward may have saved views of it."""
        if (memory := self._loaded.get(id(original))) is None:
            memory = self._loaded[id(original)] = torch.empty_like(self.weights[id(original)].data)
        elif not memory.untyped_storage().nbytes():
            memory.untyped_storage().resize_(memory.nbytes)
        return memory


class _BeforeEachOperator(operators.OperatorMode):
    def __init__(self, prepare: Callable[[], None]) -> None:
        super().__init__()
        self._prepare = prepare

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._prepare()
        return operator(*args, **kwargs)
