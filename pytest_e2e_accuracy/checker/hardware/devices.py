"""Finds the devices that a case names, and what they can hold."""

from __future__ import annotations

import torch

from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.device_kinds import KINDS, kind_of
from pytest_e2e_accuracy.errors import InputError, did_you_mean

CPU = torch.device("cpu")
BOUNDLESS = 2**60
"""The memory of a card that does not say. Only a cap on cases holds it back."""


def resolve_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return torch.device(accelerator.type) if accelerator else CPU
    try:
        device = torch.device(name)
    except RuntimeError:
        known = [*KINDS, *([accelerator.type] if accelerator else [])]
        raise InputError(f"unknown device {name!r}{did_you_mean(name, known)}") from None
    if device.type == "cpu":
        return CPU
    if accelerator is None or accelerator.type != device.type:
        present = f"cpu and {accelerator.type}" if accelerator else "only cpu"
        raise InputError(f"device {name!r} is missing: torch {torch.__version__} sees {present}")
    if device.index is not None and device.index >= (count := card_count(device)):
        raise InputError(f"device {name!r} is missing: torch sees {count} of type {device.type}")
    return device


def resolve_reference_device(name: str, device: torch.device) -> torch.device:
    if name == "auto":
        return device if has_float64(device) else CPU
    reference = resolve_device(name)
    if reference.type == device.type and reference.index is None:
        reference = device
    if not has_float64(reference):
        raise InputError(f"the reference device {name!r} has no float64; use cpu")
    return reference


def missing_accelerator() -> str | None:
    """The accelerator that torch was built for, if it cannot be used."""
    built_for = torch.accelerator.current_accelerator()
    return built_for.type if built_for and not torch.accelerator.is_available() else None


def has_float64(device: torch.device) -> bool:
    # Arithmetic, since some devices accept the dtype and then compute in float32.
    try:
        one = torch.ones(2, 2, dtype=torch.float64, device=device)
        return bool((((one + 2.0**-40) @ one) - 2).cpu()[0, 0] == 2.0**-39)
    except (RuntimeError, TypeError) as error:
        if is_trouble(error):
            raise
        return False


def multiplies_in_tf32(device: torch.device) -> bool:
    """With torch's switches as they are. By arithmetic, since a driver can overrule them."""
    kept, lost, size = 1 + 2.0**-10, 2.0**-13, 512  # Libraries keep small products in float32.
    try:
        left = torch.full((size, size), kept + lost, dtype=torch.float32).to(device)
        right = torch.eye(size, dtype=torch.float32).to(device)
        return float((left @ right).cpu()[0, 0]) == kept
    except RuntimeError as error:
        if is_trouble(error):
            raise
        return False


def card_count(device: torch.device) -> int:
    if kind_of(device.type).counts_late:
        try:
            torch.get_device_module(device).init()
        except RuntimeError as error:
            raise InputError(f"the runtime of {device.type} does not start: {error}") from error
    return torch.accelerator.device_count()


def properties_of(device: torch.device, index: int) -> object:
    get = getattr(torch.get_device_module(device), "get_device_properties", None)
    return get(index) if get else None


def is_integrated(card: torch.device) -> bool:
    """Whether its memory is the host's."""
    if card.type == "cpu":
        return False
    properties = properties_of(card, card.index or 0)
    flags = (getattr(properties, name, False) for name in ("is_integrated", "is_integrated_gpu"))
    return kind_of(card.type).is_integrated or any(flags)


def card_memories(device: torch.device) -> dict[int, int]:
    """The total bytes of each card that `device` may mean."""
    if device.type == "cpu":
        return {}
    indices = range(card_count(device)) if device.index is None else [device.index]
    return {index: _total_memory(device, index) for index in indices}


def indexed(device: torch.device, card: int | None) -> torch.device:
    if device.type == "cpu" or device.index is not None:
        return device
    index = torch.accelerator.current_device_index() if card is None else card
    return torch.device(device.type, index)


def claim_card(device: torch.device, card: int | None, limit: int | None) -> torch.device:
    """Make one card current, and hold the allocator to `limit` bytes where it can be."""
    if device.type == "cpu":
        return device
    index = indexed(device, card).index
    torch.accelerator.set_device_index(index)
    set_fraction = getattr(torch.get_device_module(device), "set_per_process_memory_fraction", None)
    if limit is not None and set_fraction is not None:
        set_fraction(min(1.0, limit / _total_memory(device, index)))
    return torch.device(device.type, index)


def _total_memory(device: torch.device, index: int) -> int:
    if total := getattr(properties_of(device, index), "total_memory", None):
        return int(total)
    recommended = getattr(torch.get_device_module(device), "recommended_max_memory", None)
    return int(recommended()) if recommended else BOUNDLESS
