"""What a call promises of an output besides its values."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pytest_e2e_accuracy.attribution import runs_their_code


class Place(NamedTuple):
    """Where a tensor lies in its storage. Strides and offset count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> Place:
        offset = int(tensor.storage_offset())
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.itemsize)

    @property
    def end(self) -> int:
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + reach + 1) * self.itemsize

    def overlaps(self, other: Place) -> bool:
        """Exactly: the keys and the values of a fused projection are interleaved, but apart."""
        if self.end <= other.offset * other.itemsize or other.end <= self.offset * self.itemsize:
            return False
        unit = math.gcd(self.itemsize, other.itemsize)
        marks = torch.zeros(max(self.end, other.end) // unit, dtype=torch.bool, device="cpu")
        self._within(marks, unit).fill_(True)
        return bool(other._within(marks, unit).any())

    def _within(self, marks: Tensor, unit: int) -> Tensor:
        width = self.itemsize // unit
        strides = (*(stride * width for stride in self.strides), 1)
        return marks.as_strided((*self.shape, width), strides, self.offset * width)


@dataclass(frozen=True)
class Traits:
    requires_grad: bool
    dtype: torch.dtype
    """A float8 output's values are compared as float32."""
    place: Place
    neighbours: Mapping[str, Place]
    """By key, the other tensors in its storage."""

    @property
    def aliases(self) -> set[str]:
        return {key for key, place in self.neighbours.items() if place.overlaps(self.place)}

    @property
    def layout(self) -> list[int]:
        """The strides that matter."""
        return [s for s, n in zip(self.place.strides, self.place.shape, strict=True) if n > 1]


def traits_of(
    outputs: Mapping[str, Tensor], others: Iterable[tuple[str, Tensor]]
) -> dict[str, Traits]:
    """`others` are the inputs, weights and buffers."""
    by_storage: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in (*outputs.items(), *others):
        if address := storage_address(tensor):
            by_storage[address].setdefault(key, tensor)
    return {
        key: Traits(
            output.requires_grad,
            output.dtype,
            Place.of(output),
            {k: Place.of(other) for k, other in by_storage[address].items() if k != key},
        )
        for key, output in outputs.items()
        if (address := storage_address(output))
    }


def storage_address(tensor: Tensor) -> int:
    """0 for one that is empty, or is not plain memory."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    has_memory = is_plain and not tensor.is_nested and tensor.numel()
    return tensor.untyped_storage().data_ptr() if has_memory else 0


def broken_promise(
    compiled: Traits, eager: Traits, training: bool, sure_aliases: Callable[[], set[str]]
) -> str:
    """Empty if there is none. `sure_aliases` are those that eager has without idle dropouts."""
    if compiled.dtype != eager.dtype:
        return f"dtype {compiled.dtype}, where eager has {eager.dtype}"
    # Without gradients, eager's view of a weight says that it has one, which nobody relies on.
    if compiled.requires_grad != eager.requires_grad and (training or compiled.requires_grad):
        return f"requires_grad is {compiled.requires_grad}, and {eager.requires_grad} in eager"
    ours, theirs = compiled.aliases, eager.aliases
    if extra := sorted(ours - theirs):
        return f"shares memory with {extra[0]}, and does not in eager"
    if theirs - ours and (lost := sorted((theirs - ours) & sure_aliases())):
        return f"does not share memory with {lost[0]}, and does in eager"
    return ""


class DropoutThatCopies(TorchFunctionMode):
    """Eager's idle dropout returns its input, and a compiler's a copy. Either is right."""

    @runs_their_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        is_in_place = name.endswith("_") or (kwargs or {}).get("inplace")
        is_idle = "dropout" in name and args and result is args[0]
        return result.clone() if is_idle and not is_in_place else result
