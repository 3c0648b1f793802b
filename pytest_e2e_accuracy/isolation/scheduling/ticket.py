"""What the scheduling knows of one running case."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pytest_e2e_accuracy.backports import StrEnum
from pytest_e2e_accuracy.supervision import Grant

Alone = Literal["", "card", "machine"]


class Wait(StrEnum):
    """What a case can be waiting for."""

    SEAT = "a seat on a card"
    ALONE = "a case that runs alone"
    HOST = "host memory"
    CARD = "card memory"


@dataclass(eq=False)
class Ticket:
    cards: Mapping[int, int] = field(default_factory=dict)
    """The bytes of each card that it could use; empty on a CPU."""
    alone: Alone = ""
    seated: bool = False
    refused: bool = False
    """Every card that it could use is retired."""
    card: int | None = None
    cores: int = 0
    threads: int = 0
    """Its cores when it was admitted."""
    shared_card: bool = False
    shared_machine: bool = False
    neighbour_hung: bool = False
    host_bytes: int = 0
    card_bytes: int = 0
    """The most that it will need at once."""
    kept: int = 0
    """Bytes on the card, apart from its turn's."""
    stuck: int = 0
    """Of those, what it still had when it was last told to free them, such as frozen weights."""
    wanted: int = 0
    least: int = 0
    """This and `wanted` are the bytes of the turn that it last asked for."""
    grant: Grant | None = None
    """The turn that it has now."""
