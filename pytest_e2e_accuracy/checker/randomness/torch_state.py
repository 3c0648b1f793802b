"""torch's global switches and generators, set for a check and then put back."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch


@contextmanager
def restored_generators() -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    card = torch.get_device_module(torch.accelerator.current_accelerator() or "cpu")
    is_in_use = hasattr(card, "get_rng_state_all") and card.is_initialized()
    on_cards = card.get_rng_state_all() if is_in_use else None
    try:
        yield
    finally:
        if on_cards:
            card.set_rng_state_all(on_cards)
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])


def allows_tf32() -> bool:
    """Whether the user has let float32 products be less exact, by either set of switches."""
    backends: Any = torch.backends
    owners = backends.cuda.matmul, backends.mkldnn.matmul
    on_xpu = torch.xpu.is_available() and backends.mkldnn.allow_tf32
    return on_xpu or any(owner.fp32_precision not in ("ieee", "none") for owner in owners)


@contextmanager
def float32_products(tf32: bool) -> Iterator[None]:
    """torch has an old and a new set of switches, and raises where they disagree. Both are set."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    operators = backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn
    with ExitStack() as stack:

        def switch(owner: Any, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # The general ones first, or an operator's would read as what it inherits from them.
        for owner in (backends, cudnn):
            switch(owner, "fp32_precision", "none")
        for owner in operators:
            switch(owner, "fp32_precision", "ieee")
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        stack.callback(setattr, cudnn, "allow_tf32", _old_switch_of_cudnn())
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        cudnn.allow_tf32 = tf32
        if torch.xpu.is_available():
            switch(onednn, "allow_tf32", tf32)
        for owner in operators:
            owner.fp32_precision = "tf32" if tf32 else "ieee"
        yield


def _old_switch_of_cudnn() -> bool:
    """While the new ones are off, it can be read only if it is off too."""
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        return True
