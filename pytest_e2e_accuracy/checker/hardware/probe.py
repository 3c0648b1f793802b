"""Finds out, before any case runs, whether a run's settings can work on this machine."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.arguments import compilation_of
from pytest_e2e_accuracy.checker.hardware import devices, environment, toolchain
from pytest_e2e_accuracy.checker.hardware.troubles import is_out_of_memory
from pytest_e2e_accuracy.errors import InputError


@dataclass
class Cards:
    working: dict[int, int] = field(default_factory=dict)
    """The bytes of each. One that another program has filled may be free in a minute."""
    idle: list[int] = field(default_factory=list)
    """Those with room to compute."""
    faults: list[str] = field(default_factory=list)


def probe(case: Case) -> dict[str, Any]:
    """The devices and the environment, or the `error` for the user.

    `doubt` names a trouble that may come only from this process having been forked.
    """
    doubt = ""
    try:
        backends.import_modules(case.imports)
        compilation_of(case.backend, case.options)
        missing = devices.missing_accelerator()
        if missing and case.device != "cpu":
            doubt = f"it saw no {missing} device"
        device = devices.resolve_device(case.device)
        _validate_suite(case)
        _use_threads()
        tried = try_cards(device)
        cards, warnings = tried.working, tried.faults
        if warnings:
            doubt = warnings[0]
            if not cards:
                raise InputError("\n".join(warnings))
        if tried.idle:
            devices.claim_card(device, min(tried.idle), None)
        reference = case.reference_device
        if tried.idle or not cards:  # A full card cannot show whether it has float64.
            reference = str(devices.resolve_reference_device(reference, device))
        if case.backend == "inductor" and (lacks := toolchain.lacks(device)):
            raise InputError("\n".join(lacks))
    except InputError as error:
        return {"error": str(error), "doubt": doubt}
    if missing and case.device == "auto":
        warnings.append(f"torch was built for {missing} but finds no such device: using the CPU")
    full = (index for index in cards if index not in tried.idle)
    warnings += [f"{device.type}:{index} is full: another program holds it" for index in full]
    described = environment.describe(device, cards)
    return {
        "device": str(device),
        "reference_device": reference,
        "environment": described,
        "versions": environment.versions(described),
        "warnings": warnings,
        "cards": list(cards.items()),
        "is_integrated": any(devices.is_integrated(torch.device(device.type, n)) for n in cards),
        "doubt": doubt,
    }


def touch_card(case: Case, card: int | None) -> None:
    """Raise if the card no longer computes."""
    backends.import_modules(case.imports)
    try:
        _compute_on(devices.claim_card(devices.resolve_device(case.device), card, None))
    except RuntimeError as error:
        if not is_out_of_memory(error):  # Other cases may have filled it.
            raise


def fault_of_the_toolchain(case: Case, card: int | None) -> str | None:
    backends.import_modules(case.imports)
    device = devices.claim_card(devices.resolve_device(case.device), card, None)
    return toolchain.fault_of_a_tiny_kernel(device, "inductor")


def _validate_suite(case: Case) -> None:
    if case.builder:
        backends.import_modules([case.builder])
        if validate := getattr(sys.modules[case.builder], "validate", None):
            validate(case)


def try_cards(device: torch.device) -> Cards:
    cards = Cards()
    for index, memory in devices.card_memories(device).items():
        card = torch.device(device.type, index)
        try:
            _compute_on(card)
        except RuntimeError as error:
            if is_out_of_memory(error):
                cards.working[index] = memory
            else:
                fault = f"{card} does not work, and gets no cases: {error}"
                cards.faults.append(fault.partition("\n")[0])
        else:
            cards.working[index] = memory
            cards.idle.append(index)
    return cards


def _compute_on(device: torch.device) -> None:
    total = (torch.ones(8).to(device) + 1).cpu().sum().item()
    if total != 16:
        raise RuntimeError(f"it adds eight twos up to {total}")


def _use_threads() -> None:
    """This hangs in the fork of a process that has used OpenMP."""
    torch.set_num_threads(2)
    torch.ones(2**18).exp()
