"""Errors that tell of the machine, and not of the model or the compiler."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pytest_e2e_accuracy.device_kinds import KINDS, DeviceKind


def is_out_of_memory(error: BaseException) -> bool:
    # Libraries that allocate for themselves raise plain RuntimeErrors.
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or _says(error, lambda kind: kind.out_of_memory)


def is_lost_card(error: BaseException) -> bool:
    return _says(error, lambda kind: kind.lost)


def is_the_cards(error: BaseException) -> bool:
    return is_lost_card(error) or _says(error, lambda kind: kind.faults)


def is_trouble(error: BaseException) -> bool:
    """No fallback may swallow it: the check would go on with less, and nobody would know."""
    return is_out_of_memory(error) or is_lost_card(error)


def _says(error: BaseException, texts_of: Callable[[DeviceKind], tuple[str, ...]]) -> bool:
    message = str(error).casefold() if isinstance(error, RuntimeError) else ""
    return any(text.casefold() in message for kind in KINDS.values() for text in texts_of(kind))
