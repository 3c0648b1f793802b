"""Finds out, before any case runs, whether a run's settings can work on this machine."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.arguments import compilation_of
from pytest_e2e_accuracy.checker.hardware import devices, environment
from pytest_e2e_accuracy.errors import InputError

_SMALL_PROGRAM = "#include <cstdint>\nstd::int64_t answer() { return 1; }\n"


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
        cards, warnings = _working_cards(device)
        if warnings:
            doubt = warnings[0]
            if not cards:
                raise InputError("\n".join(warnings))
        if cards:
            devices.claim_card(device, min(cards), None)
        reference = devices.resolve_reference_device(case.reference_device, device)
        if case.backend == "inductor":
            _require_compiler(device)
    except InputError as error:
        return {"error": str(error), "doubt": doubt}
    if missing and case.device == "auto":
        warnings.append(f"torch was built for {missing} but finds no such device: using the CPU")
    described = environment.describe(device, cards)
    return {
        "device": str(device),
        "reference_device": str(reference),
        "environment": described,
        "versions": environment.versions(described),
        "warnings": warnings,
        "cards": list(cards.items()),
        "doubt": doubt,
    }


def touch_card(case: Case, card: int | None) -> None:
    """Raise if the card no longer computes."""
    backends.import_modules(case.imports)
    try:
        _compute_on(devices.claim_card(devices.resolve_device(case.device), card, None))
    except RuntimeError as error:
        if "out of memory" not in str(error).lower():  # Other cases may have filled it.
            raise


def _validate_suite(case: Case) -> None:
    if case.builder:
        backends.import_modules([case.builder])
        if validate := getattr(sys.modules[case.builder], "validate", None):
            validate(case)


def _working_cards(device: torch.device) -> tuple[dict[int, int], list[str]]:
    cards, faults = {}, []
    for index, memory in devices.card_memories(device).items():
        card = torch.device(device.type, index)
        try:
            _compute_on(card)
        except RuntimeError as error:
            faults.append(f"{card} does not work, and gets no cases: {error}".partition("\n")[0])
        else:
            cards[index] = memory
    return cards, faults


def _compute_on(device: torch.device) -> None:
    total = (torch.ones(8).to(device) + 1).cpu().sum().item()
    if total != 16:
        raise RuntimeError(f"it adds eight twos up to {total}")


def _use_threads() -> None:
    """This hangs in the fork of a process that has used OpenMP."""
    torch.set_num_threads(2)
    torch.ones(2**18).exp()


def _require_compiler(device: torch.device) -> None:
    if device.type == "cuda":
        # Triton builds its launchers in C.
        names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, names)):
            raise InputError("Triton needs a C compiler and finds none: install gcc, or set CC")
    elif device.type == "cpu":
        compiler = environment.cxx_command()
        if fault := _fault_of(compiler):
            raise InputError(
                f"Inductor needs a working C++ compiler, and {compiler!r} {fault}: "
                "install g++ or clang++, or name one in CXX"
            )


def _fault_of(compiler: str) -> str | None:
    if not shutil.which(compiler):
        return "was not found"
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "small.cpp"), Path(folder, "small.so")
        source.write_text(_SMALL_PROGRAM)
        command = [compiler, "-shared", "-fPIC", str(source), "-o", str(library)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            return f"does not start ({error})"
        if done.returncode or not library.exists():
            return f"cannot build a library ({done.stderr.strip() or 'it printed nothing'})"
    return None
