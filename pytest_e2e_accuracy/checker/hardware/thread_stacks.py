"""CUDA sets aside a stack for every thread that a card can run: on an H100, 40% of a context."""

from __future__ import annotations

import ctypes

import torch

_STACK_SIZE = 0
"""The driver's `CU_LIMIT_STACK_SIZE`."""
WORTH_A_SHARE = 0.01
"""Of the card. Less is not worth a call to the driver in every turn."""


class ThreadStacks:
    """Given back between turns. In a turn, kernels have their usual stacks."""

    def __init__(self, device: torch.device) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._usual = ctypes.c_size_t()
        self._driver.cuCtxGetLimit(ctypes.byref(self._usual), _STACK_SIZE)
        card = torch.cuda.get_device_properties(device)
        threads = card.multi_processor_count * card.max_threads_per_multi_processor
        self.size: int = threads * self._usual.value

    @classmethod
    def if_worth_it(cls, device: torch.device, card_memory: int) -> ThreadStacks | None:
        if device.type != "cuda" or torch.version.hip:
            return None
        stacks = cls(device)
        return stacks if stacks.size > card_memory * WORTH_A_SHARE else None

    def give_back(self) -> None:
        self._driver.cuCtxSetLimit(_STACK_SIZE, ctypes.c_size_t(0))

    def restore(self) -> None:
        if self._driver.cuCtxSetLimit(_STACK_SIZE, self._usual):
            raise torch.OutOfMemoryError("out of memory: no room for the threads' stacks")
