"""Finds the devices that a case names, and what they can hold."""

from __future__ import annotations

import torch

from pytest_e2e_accuracy.errors import InputError, did_you_mean

CPU = torch.device("cpu")


def resolve_device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return torch.device(accelerator.type) if accelerator else CPU
    try:
        device = torch.device(name)
    except RuntimeError:
        known = ["cpu", "cuda", "xpu", "mps", *([accelerator.type] if accelerator else [])]
        raise InputError(f"unknown device {name!r}{did_you_mean(name, known)}") from None
    if device.type == "cpu":
        return CPU
    if accelerator is None or accelerator.type != device.type:
        present = f"cpu and {accelerator.type}" if accelerator else "only cpu"
        raise InputError(f"device {name!r} is missing: torch {torch.__version__} sees {present}")
    count = torch.accelerator.device_count()
    if device.index is not None and device.index >= count:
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
    except (RuntimeError, TypeError):
        return False


def card_memories(device: torch.device) -> dict[int, int]:
    """The total bytes of each card that `device` may mean."""
    if device.type == "cpu":
        return {}
    indices = range(torch.accelerator.device_count()) if device.index is None else [device.index]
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
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    total = getattr(properties(index), "total_memory", None) if properties else None
    # A card that does not say is taken as boundless, and is held back by a cap on cases alone.
    return int(total) if total else 2**60
