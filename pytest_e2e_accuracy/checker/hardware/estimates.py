"""The memory that a case will need, from its counts of weights and activations."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.model.instance import THINNING
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS
from pytest_e2e_accuracy.suites.workload import Footprint
from pytest_e2e_accuracy.supervision import GIB, MARGIN_TO_FIT

WORKSPACE = GIB // 4
_FRAGMENTATION = 1.15
_MARGIN_ON_TEMPORARIES = 1.5
"""On those of the largest weight. It was fitted to the peaks that ship."""


@dataclass(frozen=True)
class _Bytes:
    weights: int
    step: int
    """What one call adds to the weights."""
    wide_step: int
    results: int
    wide_results: int
    kept_on_host: int
    stages: dict[str, int]
    """What each adds on the card."""


def estimate(
    case: Case, footprint: Footprint, device: torch.device, reference_device: torch.device
) -> dict[str, int]:
    """The bytes on the `host`, the least `card` that will do, and what each stage adds there."""
    is_moved = reference_device == CPU != device
    sizes = _count(case, footprint, is_moved)
    needs = {stage: int(size * _FRAGMENTATION) + WORKSPACE for stage, size in sizes.stages.items()}
    # No model is made smaller for these. A kernel's piece holds a few tensors in float64, and the
    # graphs have a float64 run beside the narrow one.
    piece = min(sizes.wide_step, 8 * (4 * footprint.largest_weight + footprint.activations // 8))
    share = _FRAGMENTATION * (reference_device != CPU)
    for stage, size in (("kernels", piece), ("graphs", sizes.wide_step)):
        needs[stage] = needs["eager"] + int(size * share)
    if device == CPU:
        run = (sizes.results if case.end_to_end_only else sizes.step) + sizes.wide_step
        most = max(4 * footprint.parameters, sizes.weights + run)
        return {**needs, "host": sizes.kept_on_host + most}
    host = sizes.kept_on_host + sizes.wide_step * is_moved
    return {**needs, "card": _least_card(case, footprint, is_moved), "host": host}


def _least_card(case: Case, footprint: Footprint, is_moved: bool) -> int:
    """Weights and gradients are counted, so a model that is mostly those needs less margin."""

    def peak(footprint: Footprint) -> int:
        sizes = _count(case, footprint, is_moved)
        both_runs = 0 if is_moved else sizes.weights + sizes.wide_results + sizes.step
        return max(both_runs, *sizes.stages.values())

    generous = replace(
        footprint,
        activations=int(footprint.activations * _FRAGMENTATION),
        largest_weight=int(footprint.largest_weight * _MARGIN_ON_TEMPORARIES),
    )
    return int(min(peak(footprint) * _FRAGMENTATION, peak(generous) * MARGIN_TO_FIT)) + WORKSPACE


def _count(case: Case, footprint: Footprint, is_moved: bool) -> _Bytes:
    """`is_moved` tells that the float64 run is on the CPU, and the others are on a card."""
    precision = PRECISIONS[case.dtype]
    parameters, activations = footprint.parameters, footprint.activations
    largest = footprint.largest_weight
    weights = parameters * precision.storage.itemsize
    gradients = weights * case.training
    casts = parameters * 2 if precision.autocast else 0
    # Under autocast, some activations stay in float32.
    saved = activations * (precision.compute.itemsize + precision.storage.itemsize) // 2
    # Backward frees the activations as it makes the gradients. A tied weight gets two, and a sum.
    step = casts + max(saved, gradients + saved // 3)
    step += 2 * largest * precision.storage.itemsize * case.training
    wide_step = 8 * max(activations, parameters * case.training + activations // 3)
    wide_step += 8 * largest * (2 if case.training else 1)
    results = gradients + saved // 8
    wide_results = 8 * (parameters * case.training + activations // 8)
    # The weights, and each call's results.
    kept_on_host = weights + results + 2 * (gradients // THINNING + saved // 8)
    stages = {
        "build": 4 * (parameters + 2 * largest),
        "eager": weights + step,
        # Earlier outputs are held, and the third call finds the second's gradients.
        "compiled": weights + step + gradients + saved // 4,
        "replay": weights + step,
        # Each operator is redone in a wider dtype, with several temporaries.
        "second_look": step * 3 // 2 + 16 * largest,
    }
    if is_moved:  # The weights leave the card meanwhile.
        stages["second_look"] += weights
    else:
        stages |= {"reference": weights + wide_step, "comparison": step}
    return _Bytes(weights, step, wide_step, results, wide_results, kept_on_host, stages)
