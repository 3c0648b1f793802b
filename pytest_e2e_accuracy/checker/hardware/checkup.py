"""The doctor's questions to torch. Unlike the probe, it goes on after a lack."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import suppress

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.arguments import compilation_of
from pytest_e2e_accuracy.checker.hardware import devices, probe, toolchain
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.supervision import GIB

Item = tuple[str, bool, str]
"""A topic, whether it is fine, and what was found or what to do."""


def examine(case: Case) -> list[Item]:
    items = [("torch", True, str(torch.__version__)), _transformers()]
    try:
        backends.import_modules(case.imports)
        device = devices.resolve_device(case.device)
    except InputError as error:
        return [*items, ("device", False, str(error))]
    if case.device == "auto" and (missing := devices.missing_accelerator()):
        remedy = "install its driver, or give --device=cpu"
        items.append(("device", False, f"torch was built for {missing}, and sees none: {remedy}"))
    cards = probe.try_cards(device)
    items += _about_cards(device, cards)
    if cards.idle:
        device = devices.claim_card(device, min(cards.idle), None)
    compiling = list(_about_the_compiler(case, device))
    if all(is_fine for _, is_fine, _ in compiling) and (cards.idle or device == devices.CPU):
        compiling.append(_kernel(case, device))
    return items + compiling


def _transformers() -> Item:
    try:
        importlib.import_module("transformers.models.bert.modeling_bert")
    except Exception as error:
        remedy = "install it, and a torchvision that matches torch or none"
        return "transformers", False, f"{type(error).__name__}: {error}: {remedy}"
    return "transformers", True, importlib.import_module("transformers").__version__


def _about_cards(device: torch.device, cards: probe.Cards) -> Iterator[Item]:
    if device == devices.CPU:
        yield "device", True, "cpu"
    for fault in cards.faults:
        yield "device", False, f"{fault}: look at its driver"
    for index, size in cards.working.items():
        card = torch.device(device.type, index)
        if index not in cards.idle:
            yield "device", False, f"{card} is full: end the programs that hold it"
            continue
        facts = [f"{size / GIB:.1f} GiB" if size < devices.BOUNDLESS else "unknown memory"]
        with suppress(RuntimeError):
            facts.append(f"{torch.accelerator.get_memory_info(card)[0] / GIB:.1f} free")
        facts += ["shared with the host"] * devices.is_integrated(card)
        facts += ["no float64, so the reference runs on the CPU"] * (not devices.has_float64(card))
        yield "device", True, f"{card}: {', '.join(facts)}"


def _about_the_compiler(case: Case, device: torch.device) -> Iterator[Item]:
    try:
        compilation_of(case.backend, ())
    except InputError as error:
        yield "backend", False, str(error)
    else:
        yield "backend", True, case.backend
    if case.backend == "inductor":
        lacks = toolchain.lacks(device)
        yield from (("toolchain", False, lack) for lack in lacks)
        yield from [("toolchain", True, "complete")] * (not lacks)


def _kernel(case: Case, device: torch.device) -> Item:
    if fault := toolchain.fault_of_a_tiny_kernel(device, backends.resolve_backend(case.backend)):
        return "kernel", False, f"{case.backend} cannot compile one line: {fault}"
    return "kernel", True, f"one line compiled, and was right on {device}"
