"""The random numbers of one call, and what recording and replaying them have in common."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.randomness.dropout_sites import VANISHING_RATE
from pytest_e2e_accuracy.torch_compat.operators import OperatorMode, named_arguments, operator_name

Shape = tuple[int, ...]
Reading = Literal["keeps high", "keeps low", "draws nothing"]
"""How a backend that draws no mask of its own kind does dropout."""
MASK_OPERATORS = ("native_dropout", "bernoulli", "bernoulli_")
_MOST_STRAY = 8


class ReplayError(Exception):
    """The runs do not draw alike, so one's numbers cannot be given to another."""


class MissingMaskError(ReplayError):
    pass


@dataclass(frozen=True)
class Draw:
    """With no tensor, a dropout at the vanishing rate."""

    mask: Tensor | None = None
    values: Tensor | None = None
    distribution: str = ""
    is_left_out: bool = False
    """It reaches no result, so any numbers will do."""
    turn: int | None = None
    """Rises through a call. A graph's draws share one, since a compiler may reorder them."""


@dataclass
class Tape:
    """One call's draws. They are kept by shape, since a compiler may reorder unlike ones."""

    draws: dict[Shape, list[Draw]] = field(default_factory=lambda: defaultdict(list))
    live: bool = True
    """False where every dropout has the vanishing rate."""
    ambiguous: bool = False
    """A mask was derived from uniform numbers, of which a backend may keep either end."""
    spoilt: bool = False
    """A dropout at the vanishing rate happened to drop an element."""
    drawn: list[Draw] = field(default_factory=list)
    """What was really drawn, with nothing in the place of a mask that was missing or wrong."""


class Watcher(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.attention_kernels: set[str] = set()

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        self.saw(operator, args, kwargs, result)
        return result

    def saw(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        name = operator_name(operator)
        if "attention" in name and "backward" not in name:
            self.attention_kernels.add(name.lstrip("_"))
            self.on_attention(named_arguments(operator, args, kwargs).get("dropout_p", 0.0))
        elif torch.Tag.nondeterministic_seeded in operator.tags:
            drawn = result[1] if name == "native_dropout" else result
            if isinstance(drawn, Tensor):
                self.on_draw(name, named_arguments(operator, args, kwargs), drawn, result)

    def on_attention(self, rate: float) -> None:
        raise NotImplementedError

    def on_draw(self, name: str, arguments: dict[str, Any], drawn: Tensor, result: Any) -> None:
        raise NotImplementedError


def distribution_of(name: str) -> str:
    return name.removesuffix("_like")


def undo_stray_drops(name: str, arguments: dict[str, Any], result: Any) -> None:
    """CUDA's dropout drops one element in 2**25 at any rate, so a large model always loses some."""
    if name == "native_dropout" and arguments["p"] == VANISHING_RATE:
        output, mask = result
        if 0 < mask.numel() - int(mask.count_nonzero()) <= _MOST_STRAY * (1 + mask.numel() / 2**25):
            output.copy_(torch.where(mask, output, arguments["input"]))
            mask.fill_(True)


def is_vanishing(name: str, arguments: dict[str, Any]) -> bool:
    rate = arguments.get("p")
    if name == "native_dropout":
        return bool(not arguments["train"] or not VANISHING_RATE < arguments["p"] < 1)
    return name in MASK_OPERATORS and isinstance(rate, float) and rate >= 1 - VANISHING_RATE
