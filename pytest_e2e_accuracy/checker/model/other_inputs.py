"""Inputs for the later calls, derived from the first where a suite gives none."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.model.copying import convert, with_values
from pytest_e2e_accuracy.checker.model.quantised import is_float8, is_quantised
from pytest_e2e_accuracy.checker.model.tensors import named_tensors, unchanged
from pytest_e2e_accuracy.suites.workload import Inputs


def fresh_inputs(inputs: Inputs) -> Inputs:
    """New values that stay where the old ones were valid: signs, ranges, masks and indices."""
    fresh = with_values(_varied, inputs)
    return other_samples(inputs) if _are_all_kept(fresh, inputs) else fresh


def all_fresh_inputs(inputs: Inputs, survives_refusal: bool) -> Inputs:
    """With every tensor changed, which a model may refuse. On a card that can end the process."""
    if _are_all_kept(with_values(_varied, inputs), inputs):
        other = other_samples(inputs)
        if not kept_inputs(other, inputs):
            return other
    return with_values(partial(_changed, survives_refusal), inputs)


def other_samples(inputs: Inputs) -> Inputs:
    """More than the same samples in another order, at the risk that the model refuses them."""
    return with_values(_resampled, inputs)


def kept_inputs(new: Inputs, old: Inputs) -> list[str]:
    """The keys of the tensors that are the same in both."""
    before = dict(named_tensors(old, "input"))
    tensors = named_tensors(new, "input")
    return [k for k, t in tensors if t.numel() and k in before and unchanged(t, before[k])]


def _are_all_kept(new: Inputs, old: Inputs) -> bool:
    return len(kept_inputs(new, old)) == sum(bool(t.numel()) for _, t in named_tensors(old))


def _varied(tensor: Tensor) -> Tensor:
    """Whole numbers may be masks, offsets or lengths, so they only move to another sample."""
    if tensor.layout != torch.strided or is_quantised(tensor):
        return _resampled(tensor)
    if tensor.is_complex() or (tensor.is_floating_point() and not tensor.equal(tensor.round())):
        return _resampled(tensor)
    other = convert(tensor, tensor.device, None)
    return other.copy_(other.roll(1, dims=0)) if other.ndim >= 2 else other


def _changed(survives_refusal: bool, tensor: Tensor) -> Tensor:
    other = _varied(tensor)
    if not _has_plain_values(other) or not unchanged(other, tensor):
        return other
    if other.is_complex():
        return other.add_(0.5)
    is_index = not other.is_floating_point() and other.dtype != torch.bool
    may_try = survives_refusal or not is_index
    if is_index and _may_be_offsets(other):
        has_room = other[1:-1] - other[:-2] > 1
        if has_room.any() or not may_try:
            other[1:-1] -= has_room.to(other.dtype)
            return other
    values, last = other.unique(), (-1,) * other.ndim
    is_mask = bool(((values == 0) | (values == 1)).all())
    if not (may_try or is_mask):  # Each column may be looked up in a table of its own.
        return other.sub_(other.sign()) if len(values) == 1 else other
    if len(values) > 1 and not (is_mask and other.ndim > 1):
        return other.copy_(other.flatten().roll(-1).view(other.shape))
    if not is_mask:
        return other.sub_(other.sign())  # A length or a step, and still within its range.
    if may_try or values.any():
        other[last] = not other[last]  # Padding is at the end, so no row becomes empty.
    return other


def _has_plain_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() > 0 and not is_quantised(tensor)


def _may_be_offsets(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and bool(tensor[0] == 0 and (tensor[1:] >= tensor[:-1]).all())


def _resampled(tensor: Tensor) -> Tensor:
    other = convert(tensor, tensor.device, None)
    if is_float8(other):
        return other.copy_(_resampled(other.float()))
    if not _has_plain_values(other):
        return other
    generator = torch.Generator().manual_seed(other.numel())
    if other.is_floating_point() or other.is_complex():
        # A factor for each element, since a norm would undo a common one.
        return other.mul_(1 - torch.rand(other.shape, generator=generator).to(other.device) / 2)
    picks = torch.randint(other.numel(), other.shape, generator=generator)
    return other.copy_(other.flatten()[picks])
