"""The kinds and sizes of planted miscompilation. Each changes what one graph node computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

aten = torch.ops.aten
VECTOR_WIDTH = 8

Compute = Callable[[Any, list[Any], dict[str, Any], int], Any]
"""From an operator, its arguments and a random number to the wrong result."""


@dataclass(frozen=True)
class Kind:
    name: str
    family: str
    applies: Callable[[fx.Node], bool]
    compute: Compute


KINDS: list[Kind] = []


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def _name(node: fx.Node) -> str:
    return str(node.target).split(".")[1]


def _is(*names: str) -> Callable[[fx.Node], bool]:
    return lambda node: _name(node) in names


def _has_shape(rank: int) -> Callable[[fx.Node], bool]:
    def applies(node: fx.Node) -> bool:
        value = _first(node.meta["val"])
        return value.ndim >= rank and all(size > 1 for size in value.shape[value.ndim - rank :])

    return applies


def on_operator(family: str, applies: Callable[[fx.Node], bool]) -> Callable[[Compute], Compute]:
    def register(compute: Compute) -> Compute:
        KINDS.append(Kind(compute.__name__, family, applies, compute))
        return compute

    return register


def on_result(family: str, rank: int) -> Callable[[Callable[[Tensor, int], Tensor]], None]:
    """For a fault in how a result of at least `rank` axes is stored, as rows and columns."""

    def register(corrupt: Callable[[Tensor, int], Tensor]) -> None:
        def compute(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
            result = operator(*args, **kwargs)
            value = _first(result)
            matrix = value.reshape(-1, value.shape[-1] if value.ndim else 1)
            wrong = corrupt(matrix, pick).reshape(value.shape)
            return (wrong, *result[1:]) if isinstance(result, tuple | list) else wrong

        KINDS.append(Kind(corrupt.__name__, family, _has_shape(rank), compute))

    return register


def _positions(matrix: Tensor, axis: int) -> Tensor:
    return torch.arange(matrix.shape[axis], device=matrix.device).unsqueeze(1 - axis)


def _replace(args: Sequence[Any], position: int, value: Any) -> list[Any]:
    return [*args[:position], value, *args[position + 1 :]]


def _without_tail(tensor: Tensor, axis: int) -> Tensor:
    length = tensor.shape[axis]
    tail = length % VECTOR_WIDTH or 1
    return tensor.index_fill(axis, torch.arange(length - tail, length, device=tensor.device), 0)


@on_result("index", rank=1)
def columns_off_by_one(matrix: Tensor, pick: int) -> Tensor:
    return matrix.roll(1, 1)


@on_result("index", rank=2)
def rows_off_by_one(matrix: Tensor, pick: int) -> Tensor:
    return matrix.roll(1, 0)


@on_result("index", rank=2)
def one_row_from_its_neighbour(matrix: Tensor, pick: int) -> Tensor:
    return torch.where(_positions(matrix, 0) == pick % len(matrix), matrix.roll(1, 0), matrix)


@on_result("index", rank=2)
def second_half_repeats_the_first(matrix: Tensor, pick: int) -> Tensor:
    return matrix[torch.arange(len(matrix), device=matrix.device) % ((len(matrix) + 1) // 2)]


@on_operator("index", _is("embedding", "embedding_dense_backward"))
def lookup_off_by_one(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
    rows = len(args[0]) if operator is aten.embedding.default else args[2]
    return operator(*_replace(args, 1, (args[1] + 1) % rows), **kwargs)


@on_result("stride", rank=2)
def stored_transposed(matrix: Tensor, pick: int) -> Tensor:
    return matrix.t().reshape(matrix.shape)


@on_result("stride", rank=2)
def row_stride_one_short(matrix: Tensor, pick: int) -> Tensor:
    offsets = _positions(matrix, 0) * (matrix.shape[1] - 1) + _positions(matrix, 1)
    return matrix.flatten()[offsets]


@on_operator("stride", _is("mm", "bmm", "addmm"))
def operand_read_transposed(
    operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int
) -> Any:
    return operator(*args[:-1], args[-1].mT.reshape(args[-1].shape), **kwargs)


@on_operator("stride", _is("_softmax", "_safe_softmax", "_log_softmax"))
def softmax_on_wrong_axis(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
    return operator(*_replace(args, 1, (args[1] - 1) % args[0].ndim), **kwargs)


_MASK_POSITION = {"where": 0, "masked_fill": 1, "native_dropout_backward": 1}


def _on_mask(name: str, change: Callable[[Tensor], Tensor]) -> None:
    def compute(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
        if operator is aten.threshold_backward.default:
            return args[0] * change(args[1] > args[2])
        position = _MASK_POSITION[str(operator).split(".")[1]]
        return operator(*_replace(args, position, change(args[position])), **kwargs)

    KINDS.append(Kind(name, "mask", _is(*_MASK_POSITION, "threshold_backward"), compute))


_on_mask("mask_inverted", torch.logical_not)
_on_mask("mask_ignored", torch.ones_like)
_on_mask("mask_off_by_one", lambda mask: mask.roll(1))


@on_result("tail", rank=1)
def tail_columns_not_stored(matrix: Tensor, pick: int) -> Tensor:
    return _without_tail(matrix, 1)


@on_result("tail", rank=2)
def last_row_not_stored(matrix: Tensor, pick: int) -> Tensor:
    return matrix.masked_fill(_positions(matrix, 0) == len(matrix) - 1, 0)


@on_operator("tail", _is("mm", "bmm", "addmm"))
def product_drops_tail(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
    return operator(*args[:-1], _without_tail(args[-1], -2), **kwargs)


@on_operator("tail", lambda node: _name(node) in ("sum", "mean") and len(node.args) > 1)
def sum_drops_tail(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
    return operator(_without_tail(args[0], args[1][-1]), *args[1:], **kwargs)


@on_operator("tail", _is("native_layer_norm"))
def norm_counts_padding(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
    source, (width,), weight, bias, eps = args
    padding = -width % VECTOR_WIDTH or VECTOR_WIDTH
    padded = [None if t is None else F.pad(t, (0, padding)) for t in (source, weight, bias)]
    result, mean, inverse_deviation = operator(padded[0], [width + padding], *padded[1:], eps)
    return result[..., :width], mean, inverse_deviation


@on_result("scale", rank=0)
def scaled_by_20_percent(matrix: Tensor, pick: int) -> Tensor:
    return matrix * 1.2


@on_result("scale", rank=0)
def scaled_by_5_percent(matrix: Tensor, pick: int) -> Tensor:
    return matrix * 1.05


@on_result("scale", rank=0)
def negated(matrix: Tensor, pick: int) -> Tensor:
    return -matrix


@on_operator("scale", _is("native_dropout_backward"))
def dropout_scale_missing(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
    return operator(args[0], args[1], 1.0)


_OTHER_ACTIVATION = {"gelu": F.relu, "relu": F.gelu, "silu": F.gelu, "tanh": F.hardtanh}


@on_operator("scale", _is(*_OTHER_ACTIVATION))
def wrong_activation(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
    return _OTHER_ACTIVATION[str(operator).split(".")[1]](args[0])


@on_result("lost update", rank=1)
def one_element_lost(matrix: Tensor, pick: int) -> Tensor:
    row, column = divmod(pick % matrix.numel(), matrix.shape[1])
    return matrix.masked_fill((_positions(matrix, 0) == row) & (_positions(matrix, 1) == column), 0)


@on_result("lost update", rank=2)
def one_column_lost(matrix: Tensor, pick: int) -> Tensor:
    return matrix.masked_fill(_positions(matrix, 1) == pick % matrix.shape[1], 0)


@on_operator("lost update", _is("addmm"))
def bias_dropped(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
    return operator(torch.zeros_like(args[0]), *args[1:], **kwargs)


def _adds_tensors(node: fx.Node) -> bool:
    return _name(node) == "add" and isinstance(node.args[1], fx.Node)


@on_operator("lost update", _adds_tensors)
def addend_dropped(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
    return operator(*_replace(args, pick % 2, torch.zeros_like(args[pick % 2])), **kwargs)


@on_operator("lost update", _is("embedding_dense_backward"))
def scatter_overwrites(operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int) -> Any:
    indices = args[1].flatten()
    is_overwritten = (indices[:, None] == indices).triu(1).any(1).reshape(args[1].shape)
    return operator(args[0].masked_fill(is_overwritten[..., None], 0), *args[1:], **kwargs)


@on_result("precision", rank=1)
def stored_as_bfloat16(matrix: Tensor, pick: int) -> Tensor:
    return matrix.bfloat16().to(matrix.dtype)


@on_operator("precision", _is("mm", "bmm"))
def accumulates_in_bfloat16(
    operator: Any, args: list[Any], kwargs: dict[str, Any], pick: int
) -> Any:
    left, right = args
    total = operator(left[..., :1], right[..., :1, :]).bfloat16()
    for k in range(1, left.shape[-1]):
        total = total + operator(left[..., k : k + 1], right[..., k : k + 1, :]).bfloat16()
    return total.to(left.dtype)
