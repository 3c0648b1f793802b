"""Feeds the compiled run's random numbers to an uncompiled run."""

from __future__ import annotations

from collections import Counter, deque
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.randomness import dropout_sites
from pytest_e2e_accuracy.checker.randomness.dropout_sites import VANISHING_RATE
from pytest_e2e_accuracy.checker.randomness.tape import (
    MASK_OPERATORS,
    Draw,
    ReplayError,
    Tape,
    Watcher,
    distribution_of,
    is_vanishing,
)


class Player(Watcher):
    """Replaces what an uncompiled run draws with what is on the tape."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.dropouts: Counter[str] = Counter()
        """How many were `live`, and how many `vanishing`."""
        self.is_in_order = True
        """Otherwise two sizes have changed places, as experts' may, and swapped their draws."""
        self._live, self._turn = tape.live, 0
        self._left = {shape: deque(draws) for shape, draws in tape.draws.items()}

    def forward_context(self, *, has_dropout: bool) -> Any:
        return _DropoutPlayer(self) if has_dropout else nullcontext()

    def finish(self) -> None:
        for shape, draws in self._left.items():
            # Numbers that only the compiled run drew are its own fault if they reach a result.
            if any(draw.values is None for draw in draws):
                raise ReplayError(f"only the compiled run drew a mask of shape {shape}")

    def dropout_mask(self, tensor: Tensor) -> Tensor | None:
        draw = self._next(tensor) if self._live else Draw()
        if draw.values is not None:
            raise ReplayError("the compiled run has no mask for a dropout")
        mask = draw.mask
        self.dropouts["vanishing" if mask is None else "live"] += 1
        return None if mask is None else mask.to(tensor.device)

    def on_draw(self, name: str, arguments: dict[str, Any], drawn: Tensor, result: Any) -> None:
        if is_vanishing(name, arguments):
            if arguments["p"] == VANISHING_RATE:  # It too drops an element now and then.
                drawn.fill_(True)
                result[0].copy_(arguments["input"])
            return
        if (draw := self._next(drawn)).is_left_out:
            return
        recorded = draw.mask if name in MASK_OPERATORS else draw.values
        if recorded is None or {draw.distribution, distribution_of(name)} == {"rand", "randn"}:
            raise ReplayError(f"the compiled run has no match for {name}")
        drawn.copy_(recorded)
        if name == "native_dropout":
            result[0].copy_(arguments["input"] * drawn / (1 - arguments["p"]))

    def on_attention(self, rate: float) -> None:
        if rate > VANISHING_RATE * 2:
            raise ReplayError("a fused attention kernel drew a dropout mask of its own")

    def _next(self, like: Tensor) -> Draw:
        if not self._left.get(tuple(like.shape)):
            raise ReplayError(f"only eager drew numbers of shape {tuple(like.shape)}")
        draw = self._left[tuple(like.shape)].popleft()
        if draw.turn is not None:
            self.is_in_order &= draw.turn >= self._turn
            self._turn = draw.turn
        return draw


class _DropoutPlayer(TorchFunctionMode):
    """Works above the dispatcher, where dropout looks the same on each device and in each dtype."""

    def __init__(self, player: Player) -> None:
        super().__init__()
        self._player = player

    @runs_their_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        attention_rate = dropout_sites.ATTENTION_RATE.get(func)
        if attention_rate and (rate := attention_rate.get(args, kwargs)):
            self._player.dropouts["vanishing"] += 1
            if rate != VANISHING_RATE:
                args, kwargs = attention_rate.replaced(args, kwargs, 0.0)
        elif dropout_sites.is_active_dropout(func, args, kwargs):
            mask = self._player.dropout_mask(dropout_sites.INPUT.get(args, kwargs))
            # Checkpointing runs the model again in backward, out of this mode's sight, and needs
            # the same operators both times. So a rate that has vanished already is left to run.
            if dropout_sites.RATE.get(args, kwargs) != VANISHING_RATE:
                return self._dropout(mask, args, kwargs)
        return func(*args, **kwargs)

    @staticmethod
    def _dropout(mask: Tensor | None, args: Any, kwargs: Any) -> Tensor:
        tensor: Tensor = dropout_sites.INPUT.get(args, kwargs)
        inplace = dropout_sites.INPLACE.get(args, kwargs)
        if mask is None:
            return tensor if inplace else tensor.clone()
        scale: float = 1 / (1 - dropout_sites.RATE.get(args, kwargs))
        return tensor.mul_(mask).mul_(scale) if inplace else tensor * mask * scale
