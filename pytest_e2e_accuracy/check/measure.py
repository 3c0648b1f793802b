"""How far one tensor is from another: as a whole, and at its worst row, column and element."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**24
_SHORTEST_ROW = 8
_FILL_GAP = 1000.0


class Distance(NamedTuple):
    """L2 norms of a difference. A NaN or infinity in it makes all of them infinite."""

    tensor: float
    scale: float
    """The part along the reference. Noise has little, so a wrong factor stands out here."""
    row: float
    column: float
    element: float


INFINITE = Distance(*[math.inf] * len(Distance._fields))


class Target:
    """A reference tensor, which others are measured against in chunks on its own device."""

    def __init__(self, reference: Tensor) -> None:
        self._reference = _as_matrix(reference)
        self.fill = _fill_positions(self._reference)
        """Where the reference holds a mask's value, which would swamp every norm."""
        self.size = self.distance(reference.new_zeros(()).expand(reference.shape))

    def distance(self, value: Tensor, other: Tensor | None = None) -> Distance:
        """From `value` to the reference, or to `other`."""
        rows, columns = self._reference.shape
        if rows * columns == 0:
            return Distance(0.0, 0.0, 0.0, 0.0, 0.0)
        zeros = torch.zeros(4, dtype=torch.float64, device=self._reference.device)
        along, length, row, element = zeros
        column_squares = zeros.new_zeros(columns)
        for reference, difference in self._differences(value, other):
            along = along + torch.dot(difference.flatten(), reference.flatten())
            length = length + torch.dot(reference.flatten(), reference.flatten())
            squares = difference.square_()
            row = torch.maximum(row, squares.sum(1).max())
            element = torch.maximum(element, squares.max())
            column_squares += squares.sum(0)
        scale = torch.where(length > 0, (along / length.sqrt()).square(), 0.0)
        parts = (column_squares.sum(), scale, row, column_squares.max(), element)
        distance = Distance(*torch.stack(parts).sqrt().tolist())
        return distance if all(map(math.isfinite, distance)) else INFINITE

    def same_fill(self, compiled: Tensor, eager: Tensor) -> bool:
        """A mask's value depends on the dtype, so eager's is the one to match."""
        if self.fill is None:
            return True
        ours, theirs = (
            _as_matrix(t)[self.fill.to(t.device)].cpu().double() for t in (compiled, eager)
        )
        # In half precision, the lowest value plus a score may or may not round to infinity.
        lowest = torch.finfo(eager.dtype).min / 2 if eager.itemsize == 2 else -math.inf
        return bool(
            (torch.isclose(ours, theirs, rtol=0.02) | ((ours < lowest) & (theirs < lowest))).all()
        )

    def _differences(self, value: Tensor, other: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        rows, columns = self._reference.shape
        matrices = [
            self._reference,
            _as_matrix(value),
            *([] if other is None else [_as_matrix(other)]),
        ]
        step = max(1, _CHUNK_ELEMENTS // columns)
        for start in range(0, rows, step):
            reference, first, *second = (
                matrix[start : start + step].to(self._reference.device).double()
                for matrix in matrices
            )
            difference = first - (second[0] if second else reference)
            if self.fill is not None:
                fill = self.fill[start : start + step]
                reference, difference = (
                    reference.masked_fill(fill, 0),
                    difference.masked_fill(fill, 0),
                )
            yield reference, difference


def _as_matrix(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    columns = 1
    for size in reversed(tensor.shape):
        if columns >= _SHORTEST_ROW:
            break
        columns *= size
    return tensor.reshape(tensor.numel() // max(columns, 1), columns)


def _fill_positions(reference: Tensor) -> Tensor | None:
    """Infinities, and a repeated negative value that dwarfs the rest, such as -1e9."""
    if reference.numel() == 0:
        return None
    lowest, highest = torch.stack(torch.aminmax(reference)).tolist()
    if math.isinf(lowest) or math.isinf(highest):
        fill = reference.isinf()
    elif lowest < 0 and -lowest > _FILL_GAP * abs(highest):
        fill = reference <= lowest * (1 - 1 / _FILL_GAP)
        rest = float(reference.masked_fill(fill, 0).abs().max())
        is_dtype_limit = lowest < -1e300
        if not is_dtype_limit and (fill.sum() < 2 or not 0 < _FILL_GAP * rest < -lowest):
            return None
    else:
        return None
    return None if fill.all() else fill
