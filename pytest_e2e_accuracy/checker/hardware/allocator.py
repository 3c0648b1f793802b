"""torch's caching allocator on one card, as far as its back end tells and obeys."""

from __future__ import annotations

import gc
from collections import Counter
from contextlib import suppress

import torch

from pytest_e2e_accuracy.checker.hardware import devices
from pytest_e2e_accuracy.checker.hardware.thread_stacks import ThreadStacks
from pytest_e2e_accuracy.supervision import Holding, Supervision
from pytest_e2e_accuracy.torch_compat import operators

_FEW_BYTES = 32 * 2**20
_FRAGMENTATION = 1.25


def allocator_of(device: torch.device, supervision: Supervision) -> Allocator | None:
    if device == devices.CPU:
        return None
    shared = supervision.card_memory if supervision.card is not None else None
    stacks = ThreadStacks.if_worth_it(device, shared) if shared else None
    return Allocator(device, stacks, freezes=supervision.may_park)


class Allocator:
    def __init__(
        self, device: torch.device, stacks: ThreadStacks | None = None, *, freezes: bool = False
    ) -> None:
        """`freezes` tells that this process hides its objects from the collector as it compiles."""
        self._device = device
        self._stacks = stacks
        self._freezes, self._lasting = freezes, 0
        self.overhead = stacks.size if stacks else 0
        """What a turn takes outside the allocator."""

    def open(self, limit: int) -> None:
        """For a turn."""
        devices.claim_card(self._device, None, limit)
        if self._stacks:
            self._stacks.restore()

    def close(self, limit: int) -> None:
        """A compiler still runs a few small kernels."""
        devices.claim_card(self._device, None, limit)
        if self._stacks:
            self._stacks.give_back()

    def collect_garbage(self) -> None:
        """For when nothing should be left. A collection takes a second after a compilation."""
        self.trim()
        if self._allocated() > _FEW_BYTES:
            gc.collect()
        if self._freezes and self._allocated() > self._lasting + _FEW_BYTES:
            # After a graph break, a cycle in Dynamo can hold a whole call's results.
            gc.unfreeze()
            gc.collect()
            gc.freeze()
            self._lasting = self._allocated()

    def trim(self) -> None:
        """Hand freed memory back to the driver."""
        with suppress(RuntimeError):
            operators.drop_workspaces(self._device)
            torch.accelerator.empty_cache()

    def holding(self) -> Holding:
        kept = self._figures()["reserved_bytes.all.current"]
        try:
            return Holding(kept, *torch.accelerator.get_memory_info(self._device))
        except RuntimeError:
            return Holding(kept)

    def peak(self) -> int:
        """The most that was needed since `reset_peak`. A cache fills whatever it is allowed."""
        figures = self._figures()
        needed = int(figures["allocated_bytes.all.peak"] * _FRAGMENTATION)
        return min(figures["reserved_bytes.all.peak"], needed)

    def reset_peak(self) -> None:
        with suppress(RuntimeError):
            torch.accelerator.reset_peak_memory_stats(self._device)

    def _allocated(self) -> int:
        return self._figures()["allocated_bytes.all.current"]

    def _figures(self) -> Counter[str]:
        try:
            return Counter(torch.accelerator.memory_stats(self._device))
        except RuntimeError:  # Not every back end keeps them.
            return Counter()
