"""Estimates a case's memory, and chooses the size and reference device that fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.check.devices import CPU
from pytest_e2e_accuracy.check.precision import PRECISIONS
from pytest_e2e_accuracy.suites.workload import Footprint

GIB = 2**30
_CARD_SHARE = 0.92  # The rest is the context, and what the allocator cannot reuse.
_WORKSPACE = GIB // 2


class DoesNotFitError(Exception):
    """Not even with the machine to itself."""


@dataclass(frozen=True)
class Plan:
    size: str
    reference_device: torch.device
    host_bytes: int = 0
    compile_card_bytes: int = 0
    judge_card_bytes: int = 0
    note: str = ""


def plan_case(
    case: Case,
    footprint: Callable[[Case], Footprint] | None,
    device: torch.device,
    reference_device: torch.device,
    card_memory: int,
    host_memory: int,
) -> Plan:
    """Takes `footprint` as None for a suite whose models come in one size."""
    if footprint is None:
        return Plan("full", reference_device)
    if case.size != "auto":
        choices = [(case.size, reference_device)]
    elif device == CPU:
        choices = [("full" if case.pretrained else "tiny", reference_device)]
    else:
        choices = [("full", reference_device), ("shallow", reference_device)]
        choices += [("shallow", CPU)] if case.reference_device == "auto" else []
    first_shortfall = ""
    for size, reference in choices:
        plan = estimate(case, footprint(replace(case, size=size)), size, device, reference)
        shortfall = _shortfall(plan, card_memory, host_memory)
        if shortfall is None:
            moved = ", with the reference on the CPU" if reference != reference_device else ""
            note = f"Ran {size}{moved}: {first_shortfall}." if first_shortfall else ""
            return replace(plan, note=note)
        first_shortfall = first_shortfall or shortfall
    raise DoesNotFitError(shortfall)


def estimate(
    case: Case,
    footprint: Footprint,
    size: str,
    device: torch.device,
    reference_device: torch.device,
) -> Plan:
    precision = PRECISIONS[case.dtype]
    parameters, activations = footprint.parameters, footprint.activations
    weights = parameters * precision.storage.itemsize
    gradients = weights if case.training else 0
    casts = parameters * 2 if precision.autocast else 0
    # Under autocast, some activations stay in float32.
    activation_bytes = (precision.compute.itemsize + precision.storage.itemsize) // 2
    run = weights + gradients + casts + activations * activation_bytes
    build = parameters * 4
    reference_gradients = parameters * 8 if case.training else 0
    reference_run = parameters * 8 + reference_gradients + activations * 8
    # The weights, both calls' results, and eager's for the suspects.
    kept = weights + 2 * gradients + activations * activation_bytes // 2
    if device == CPU:
        return Plan(
            size, CPU, host_bytes=kept + max(build, reference_run, reference_gradients + run)
        )
    compile_bytes = max(build, run) + _WORKSPACE
    if reference_device == CPU:
        return Plan(size, CPU, kept + reference_run, compile_bytes, run + _WORKSPACE)
    judge_bytes = max(reference_run, reference_gradients + run) + _WORKSPACE
    return Plan(size, reference_device, kept, compile_bytes, judge_bytes)


def _shortfall(plan: Plan, card_memory: int, host_memory: int) -> str | None:
    card = max(plan.compile_card_bytes, plan.judge_card_bytes) / _CARD_SHARE
    for place, needed, present in (
        ("card", card, card_memory),
        ("host", plan.host_bytes, host_memory),
    ):
        if needed > present:
            return (
                f"at size {plan.size} it needs about {needed / GIB:.1f} GiB on the {place},"
                f" which has {present / GIB:.1f}"
            )
    return None
