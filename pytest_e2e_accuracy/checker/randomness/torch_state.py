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
    return any(owner.fp32_precision not in ("ieee", "none") for owner in owners)


@contextmanager
def true_float32() -> Iterator[None]:
    """No TF32. torch has two sets of switches for it, and raises if they are mixed."""
    backends: Any = torch.backends
    with ExitStack() as stack:

        def switch(owner: Any, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        try:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            switch(backends.cudnn, "allow_tf32", False)
            if torch.xpu.is_available():
                switch(backends.mkldnn, "allow_tf32", False)
        except RuntimeError:
            cudnn, onednn = backends.cudnn, backends.mkldnn
            for owner in (backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv):
                switch(owner, "fp32_precision", "ieee")
        yield
