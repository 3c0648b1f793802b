"""Chooses the size and the reference device that fit, by estimates and by measurements."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.hardware.estimates import WORKSPACE, estimate
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.suites.workload import Footprint
from pytest_e2e_accuracy.supervision import CONTEXT, GIB, MARGIN_TO_FIT, USABLE_SHARE, Supervision
from pytest_e2e_accuracy.variants import processes, rows

_MARGIN_ON_A_MEASUREMENT = 1.08
_UNKNOWN_MODEL = Footprint(parameters=10**8, activations=10**8)
"""A first guess. Once the model is built and has run, it is known."""
_MOST_PARAMETERS_TO_TRAIN_ON_A_CORE = 10**9
"""In a full night a case has one thread, on which a larger model's float64 runs risk a timeout."""


class DoesNotFitError(Exception):
    """Not even with the machine to itself."""


@dataclass(frozen=True)
class Sizing:
    size: str
    reference_device: torch.device
    needs: Mapping[str, int]
    """The bytes on the `host`, the most on the `card`, and what each stage adds there."""
    note: str = ""
    can_shrink: bool = False
    is_a_guess: bool = False


def size_case(
    case: Case,
    footprint: Callable[[Case], Footprint] | None,
    device: torch.device,
    reference_device: torch.device,
    supervision: Supervision,
) -> Sizing:
    """`footprint` is None for a suite whose models come in one size."""
    if footprint is None:
        guess = {**estimate(case, _UNKNOWN_MODEL, device, reference_device), "host": 0, "card": 0}
        measured = supervision.measured.get("full", {})
        peaks = measured["peaks"] if measured.get("dtype") == case.dtype else {}
        needs = guess | _with_margin(peaks)
        needs["host"] += needs["card"] * supervision.card_is_integrated
        return Sizing("full", reference_device, needs, is_a_guess=True)
    if case.size != "auto":
        choices = [(case.size, reference_device)]
    elif device == CPU:
        choices = [("full" if case.pretrained else "tiny", reference_device)]
    else:
        choices = [] if case.starts_shallow else [("full", reference_device)]
        choices += [("shallow", reference_device)]
        may_move = case.reference_device == "auto" and reference_device != CPU
        choices += [("shallow", CPU)] * may_move
        choices += [] if case.pretrained else [("tiny", reference_device)]
    first_shortfall, ran_out = "", supervision.sizes_too_large
    for number, (size, reference) in enumerate(choices, 1):
        sized = replace(case, size=size)
        counts, is_last = footprint(sized), number == len(choices)
        if reference != reference_device and not is_last and _is_slow_on_a_core(case, counts):
            continue
        measured = supervision.measured.get(size) if reference == device else None
        needs = _corrected(sized, _under_variants(counts, case), device, reference, measured)
        needs["host"] += needs.get("card", 0) * supervision.card_is_integrated
        shortfall = _shortfall(size, needs, supervision)
        if shortfall is None and ran_out:
            shortfall, ran_out = f"at size {size} it ran out of memory", ran_out - 1
        if shortfall is None:
            moved = ", with the reference on the CPU" if reference != reference_device else ""
            note = f"Ran {size}{moved}: {first_shortfall}." if first_shortfall else ""
            return Sizing(size, reference, needs, note, can_shrink=not is_last)
        first_shortfall = first_shortfall or shortfall
    raise DoesNotFitError(shortfall)


def needs_after_eager(plan: Plan, case: Case, peak: int) -> dict[str, int]:
    """Whatever the weights and gradients do not explain of the run's peak is activations."""
    sizes = [parameter.numel() for parameter in plan.module.parameters()]
    rest = peak - sum(sizes) * plan.precision.storage.itemsize * (1 + case.training)
    activations = max(rest, 0) // plan.precision.compute.itemsize
    footprint = Footprint(sum(sizes), activations, max(sizes, default=0))
    return estimate(case, _under_variants(footprint, case), plan.device, plan.reference_device)


def _is_slow_on_a_core(case: Case, footprint: Footprint) -> bool:
    return case.training and footprint.parameters > _MOST_PARAMETERS_TO_TRAIN_ON_A_CORE


def _under_variants(footprint: Footprint, case: Case) -> Footprint:
    parameters, activations = (
        count * processes(case) for count in (footprint.parameters, footprint.activations)
    )
    for row in rows(case.variant):
        parameters, activations = int(parameters * row.weights), int(activations * row.activations)
    return replace(footprint, parameters=parameters, activations=activations)


def _corrected(
    case: Case,
    footprint: Footprint,
    device: torch.device,
    reference_device: torch.device,
    measured: Mapping[str, Any] | None,
) -> dict[str, int]:
    """A peak that was measured in another dtype is scaled as the estimates are."""
    needs = estimate(case, footprint, device, reference_device)
    if measured:
        then = estimate(replace(case, dtype=measured["dtype"]), footprint, device, reference_device)
        peaks = {k: peak * needs[k] / then[k] for k, peak in measured["peaks"].items() if k in then}
        # In inference these measure next to nothing, which no factor makes into autocast's casts.
        for stage in peaks.keys() & {"comparison", "second_look"}:
            peaks[stage] = max(peaks[stage], measured["peaks"][stage] + needs[stage] - then[stage])
        if "reference" in peaks:  # It may have run end to end only.
            peaks.setdefault("graphs", needs["graphs"] * peaks["reference"] / needs["reference"])
        needs |= _with_margin(peaks)
    return needs


def _with_margin(peaks: Mapping[str, float]) -> dict[str, int]:
    return {
        name: int(peak * (MARGIN_TO_FIT if name == "card" else _MARGIN_ON_A_MEASUREMENT))
        + WORKSPACE // 2
        for name, peak in peaks.items()
    }


def _shortfall(size: str, needs: Mapping[str, int], supervision: Supervision) -> str | None:
    card = (needs["card"] + CONTEXT) / USABLE_SHARE if "card" in needs else 0
    for place, needed, present in (
        ("card", card, supervision.card_memory),
        ("host", needs["host"], supervision.host_memory),
    ):
        if present is not None and needed > present:
            return (
                f"at size {size} it needs about {needed / GIB:.1f} GiB on the {place},"
                f" which has {present / GIB:.1f}"
            )
    return None
