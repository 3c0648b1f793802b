"""What a running check asks of the process around it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

GIB = 2**30
CONTEXT = int(0.7 * GIB)
"""The most that a process holds on its card outside torch's allocator."""
USABLE_SHARE = 0.96
"""Of a card. The rest is for what a compiler allocates while it tunes, which nobody reserves."""
MARGIN_TO_FIT = 1.02
"""On bytes that were counted or measured, where they decide whether a model is made smaller."""


class Holding(NamedTuple):
    """Bytes on a card, between two stages."""

    kept: int = 0
    """By this process."""
    free: int = 0
    total: int = 0
    """This and `free` are of the whole card, and 0 where its driver does not tell."""


class Grant(NamedTuple):
    size: int
    """Bytes, on top of those kept. With 0, the check must free what it keeps and ask again."""
    is_last: bool = False
    """Asking for more would get no more."""


@dataclass
class Supervision:
    """A process with the machine to itself. A supervised child has a subclass that shares it."""

    evidence: Path | None = None
    """Where to write generated code, as soon as it exists, so that it survives a crash."""
    card: int | None = None
    """The index of the card to use; None for the one that the case's device names."""
    card_memory: int | None = None
    """The most bytes that one case may ever use on the card; None for all of it."""
    card_is_integrated: bool = False
    """What a case takes on the card, it takes from the host."""
    host_memory: int | None = None
    may_fork: bool = False
    """This process is a fresh fork, so one more fork works too, until it runs an operator."""
    may_park: bool = False
    """Others want the card, so the weights should leave it while the model is compiled."""
    measured: dict[str, Any] = field(default_factory=dict)
    """By size, the `dtype` and the `peaks` of the most alike case that has run."""
    sizes_too_large: int = 0
    """How many of the choices of `--e2e-size=auto` have run out of memory."""

    def enter_phase(self, phase: str, size: str) -> None:
        """Say what is about to run, so that a crash or a hang can be placed."""

    def offer(self, remedy: str) -> None:
        """Say what another try could change, should this one fail: `smaller` or `unparked`."""

    def admit(self, host_bytes: int, card_bytes: int) -> int | None:
        """Wait for room for a case with these peaks, and return its cores (None: no change).

        A check calls this before it touches the card. `host_bytes` leaves out the interpreter.
        """
        return None

    def reserve(self, wanted: int, least: int, holding: Holding) -> Grant | None:
        """Wait for a turn on the card, which ends the last one. None stands for no limit."""
        return None

    def release(self, holding: Holding) -> None:
        """End the turn."""
