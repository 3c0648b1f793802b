"""Runs a narrow model with a float64 shadow behind each tensor, which is never rounded.

The model sees its own dtypes, so Dynamo's guards hold and it takes the branches that it always
takes. Each tensor is its shadow, rounded, so that code which reads memory, as NumPy does, gets the
same in every run. Whole numbers and masks are computed from the shadows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.proof.draws import dropped, is_random
from pytest_e2e_accuracy.checker.proof.wide import OutOfReachError, Wide
from pytest_e2e_accuracy.checker.randomness.tape import undo_stray_drops
from pytest_e2e_accuracy.checker.reference.float64 import WIDER
from pytest_e2e_accuracy.torch_compat import operators
from pytest_e2e_accuracy.torch_compat.operators import OperatorMode, operator_name


class Shadows(OperatorMode):
    opens_subclasses = True

    def __init__(self, wide: Wide, weights: Iterable[Tensor]) -> None:
        """`weights` are too large to keep in float64, and are widened for each use."""
        super().__init__()
        self.wide = wide
        self.gap = ""
        """Why it gave up. The model then runs on without shadows."""
        self.on_value: Callable[[Any], None] = lambda value: None
        self._weights = {weight.untyped_storage().data_ptr() for weight in weights}
        self._memory = WeakIdKeyDictionary()
        self._taken = WeakIdKeyDictionary()
        """The shadows' own storages."""

    def give_up(self, reason: str) -> None:
        self.gap = self.gap or reason
        self._memory.clear()

    def is_weight(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return storage.data_ptr() in self._weights and storage not in self._memory

    def of(self, value: Any, to_write: bool = False) -> Any:
        if not (isinstance(value, Tensor) and value.dtype in WIDER):
            return value
        if value.layout != torch.strided or operators.wraps_tensors(value) or value.is_nested:
            raise OutOfReachError("the model has a tensor that is not dense")
        if self.is_weight(value) and not to_write:
            return value
        storage, narrow = value.untyped_storage(), value.dtype.to_real()
        dtype, memory = self._memory.get(storage, (None, None))
        if dtype != narrow or len(memory) != storage.nbytes() // narrow.itemsize:
            memory = self.wide.of(value.new_empty(0, dtype=narrow).set_(storage))
            self._keep(value, memory)
        memory = torch.view_as_complex(memory.view(-1, 2)) if value.is_complex() else memory
        shadow = memory.as_strided(value.shape, value.stride(), value.storage_offset())
        shadow = shadow.conj() if value.is_conj() else shadow
        return -shadow if value.is_neg() else shadow

    def attach(self, real: Any, exact: Any) -> None:
        if not (isinstance(real, Tensor) and isinstance(exact, Tensor) and real.numel()):
            return
        if real.shape != exact.shape:
            raise OutOfReachError("a tensor's shape depends on rounding")
        if self._may_take_over(real, exact):  # A copy would double the largest tensor.
            self._keep(real, exact.detach().as_strided([exact.numel()], [1]))
        once = tuple(slice(None if stride else 1) for stride in real.stride())
        shadows = [self.of(real, to_write=True)] if real.dtype in WIDER else []
        for target in (*shadows, real.data):
            if target.data_ptr() != exact.data_ptr() or target.stride() != exact.stride():
                target[once].copy_(exact[once])

    def _keep(self, real: Tensor, memory: Tensor) -> None:
        self._memory[real.untyped_storage()] = real.dtype.to_real(), memory
        self._taken[memory.untyped_storage()] = True

    def _may_take_over(self, real: Tensor, exact: Tensor) -> bool:
        return (
            real.dtype in WIDER
            and exact.dtype == torch.float64
            and _fills_its_storage(real)
            and _fills_its_storage(exact)
            and real.stride() == exact.stride()
            and real.untyped_storage() not in self._memory
            and exact.untyped_storage() not in self._taken
        )

    @runs_their_code
    def call_higher_order(self, operator: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if operators.has_floats((args, kwargs, result)):
            self.give_up(f"{operator.__name__} cannot be run in float64")
        return result

    def saw(self, operator: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        self.give_up(f"{operator.overloadpacket} is drawn again in backward")

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operator_name(operator)
        if self.gap or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if "empty" in name or is_random(operator):
            result = operator(*args, **kwargs)
            undo_stray_drops(name, operators.named_arguments(operator, args, kwargs), result)
            return self._drawn(name, result, args)
        written = list(operators.written_arguments(operator, args, kwargs))
        try:
            exact, changed = self._exactly(operator, args, kwargs, written)
        except OutOfReachError as error:
            self.give_up(str(error))
            return operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        if isinstance(result, bool | float):
            return exact
        pairs = zip(*map(operators.as_list, (result, exact)), strict=False)
        try:
            for real, wide in zip(written, changed, strict=True) if written else pairs:
                self.attach(real, wide)
                self.on_value(wide)
        except OutOfReachError as error:
            self.give_up(str(error))
        return result

    def _exactly(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Any]
    ) -> tuple[Any, list[Any]]:
        """Also returns what it wrote in place."""
        own = {
            id(t): self.of(t, to_write=True) if t.dtype in WIDER else self.wide.of(t).clone()
            for t in written
        }

        def shadow(value: Any) -> Any:
            return own[id(value)] if id(value) in own else self.of(value)

        values = operators.map_arguments(shadow, kwargs.values())
        wide_kwargs = dict(zip(kwargs, values, strict=True))
        exact = self.wide.call(operator, operators.map_arguments(shadow, args), wide_kwargs)
        return exact, [own[id(tensor)] for tensor in written]

    def _drawn(self, name: str, result: Any, args: tuple[Any, ...]) -> Any:
        """The numbers are the same in every precision."""
        try:
            if name == "native_dropout":
                source = self.wide.of(self.of(args[0]))
                self.attach(result[0], dropped(source, result[1], *args[1:])[0])
            elif name.endswith("_"):
                self.attach(result, result.clone())
        except OutOfReachError as error:
            self.give_up(str(error))
        return result


def _fills_its_storage(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or operators.wraps_tensors(tensor) or tensor.is_nested:
        return False
    is_as_stored = tensor.is_contiguous() and not tensor.is_neg()
    return is_as_stored and tensor.nbytes == tensor.untyped_storage().nbytes()
