"""How far one tensor is from another: as a whole, and at its worst row, column and element."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**22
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
        self._reference = as_matrix(reference)
        self.fill = _fill_positions(self._reference)
        """Where the reference holds a mask's value, which would swamp every norm."""

    def distance(self, value: Tensor, other: Tensor | None = None) -> Distance:
        """From `value` to the reference, or to `other`."""
        return self.distances([value], other)[0]

    def distances(
        self, values: Sequence[Tensor | None], other: Tensor | None = None
    ) -> list[Distance]:
        """All in one pass, since a card is slow to start and stop. None stands for zeros."""
        rows, columns = self._reference.shape
        if rows * columns == 0:
            return [Distance(0.0, 0.0, 0.0, 0.0, 0.0)] * len(values)
        chunks, column_squares = [], self._reference.new_zeros((), dtype=torch.float64)
        for reference, differences in self._differences(values, other):
            along = (differences * reference).sum((1, 2))
            length = reference.square().sum().expand(len(values))
            squares = differences.square_()
            chunks.append(
                torch.stack([along, length, squares.sum(2).amax(1), squares.amax((1, 2))])
            )
            column_squares = squares.sum(1).add_(column_squares)
        stacked = torch.stack(chunks)
        of_columns = torch.stack([column_squares.sum(1), column_squares.amax(1)])
        figures = torch.cat([stacked[:, :2].sum(0), stacked[:, 2:].amax(0), of_columns])
        return [_distance(*parts) for parts in figures.T.tolist()]

    def same_fill(self, compiled: Tensor, eager: Tensor) -> bool:
        """A mask's value depends on the dtype, so eager's is the one to match."""
        if self.fill is None:
            return True
        ours, theirs = (
            as_matrix(t)[self.fill.to(t.device)].cpu().double() for t in (compiled, eager)
        )
        # In half precision, the lowest value plus a score may or may not round to infinity.
        lowest = torch.finfo(eager.dtype).min / 2 if eager.itemsize == 2 else -math.inf
        return bool(
            (torch.isclose(ours, theirs, rtol=0.02) | ((ours < lowest) & (theirs < lowest))).all()
        )

    def _differences(
        self, values: Sequence[Tensor | None], other: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Some rows of the reference, and of each value's difference."""
        (rows, columns), device = self._reference.shape, self._reference.device
        matrices = [value if value is None else as_matrix(value) for value in values]
        origin = self._reference if other is None else as_matrix(other)
        step = max(1, _CHUNK_ELEMENTS // columns)
        for start in range(0, rows, step):
            part = slice(start, start + step)
            reference = self._reference[part].double()
            differences = reference.new_zeros(len(values), *reference.shape)
            for difference, matrix in zip(differences, matrices, strict=True):
                if matrix is not None:
                    difference.copy_(matrix[part].to(device))
            differences -= origin[part].to(device)
            if self.fill is not None:
                reference = reference.masked_fill(self.fill[part], 0)
                differences.masked_fill_(self.fill[part], 0)
            yield reference, differences


def _distance(
    along: float, length: float, row: float, element: float, total: float, column: float
) -> Distance:
    """From sums of squares, and the product with the reference."""
    scale = abs(along) / math.sqrt(length) if length > 0 else 0.0
    distance = Distance(math.sqrt(total), scale, *map(math.sqrt, (row, column, element)))
    return distance if all(map(math.isfinite, distance)) else INFINITE


def as_matrix(tensor: Tensor) -> Tensor:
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
