"""Records the random numbers of the compiled run, and feeds the same ones to the other runs."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from math import prod, sqrt
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pytest_e2e_accuracy.check import dropout_sites
from pytest_e2e_accuracy.check.dropout_sites import VANISHING_RATE, Site
from pytest_e2e_accuracy.check.inductor_draws import Recipe, is_seed_request
from pytest_e2e_accuracy.check.torch_internals import OperatorMode, named_arguments, operator_name

Shape = tuple[int, ...]
Reading = Literal["keeps high", "keeps low", "draws nothing"]
"""How a backend that draws no mask of its own kind does dropout."""
_MASK_OPERATORS = ("native_dropout", "bernoulli", "bernoulli_")
# A draw is exactly zero, and so dropped at any rate, once in 2**31.
_FEW_ENOUGH_TO_TRUST = 100_000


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


@dataclass
class _Stretch:
    """What was drawn in one run of a graph, or between two."""

    sites: Sequence[Site] = ()
    recipes: Sequence[Recipe] = ()
    seeds: dict[str, Tensor] = field(default_factory=dict)
    draws: list[tuple[Shape, Draw]] = field(default_factory=list)


class _Watcher(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.attention_kernels: set[str] = set()

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        name = operator_name(operator)
        if "attention" in name and "backward" not in name:
            self.attention_kernels.add(name.lstrip("_"))
            self.on_attention(named_arguments(operator, args, kwargs).get("dropout_p", 0.0))
        elif torch.Tag.nondeterministic_seeded in operator.tags:
            drawn = result[1] if name == "native_dropout" else result
            if isinstance(drawn, Tensor):
                self.on_draw(name, named_arguments(operator, args, kwargs), drawn, result)
        return result

    def on_attention(self, rate: float) -> None:
        raise NotImplementedError

    def on_draw(self, name: str, arguments: dict[str, Any], drawn: Tensor, result: Any) -> None:
        raise NotImplementedError


def _distribution(name: str) -> str:
    return name.removesuffix("_like")


def _is_vanishing(name: str, arguments: dict[str, Any]) -> bool:
    rate = arguments.get("p")
    if name == "native_dropout":
        return bool(not arguments["train"] or not VANISHING_RATE < arguments["p"] < 1)
    return name in _MASK_OPERATORS and isinstance(rate, float) and rate == 1.0


class Recorder(_Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()
        """The random operators that ran."""
        self._stretches = [_Stretch()]
        self._hidden_mask = False
        self._spoilt = False

    @contextmanager
    def inside_graph(self, sites: Sequence[Site], recipes: Sequence[Recipe]) -> Iterator[None]:
        self._stretches.append(_Stretch(sites, recipes))
        try:
            yield
        finally:
            self._stretches.append(_Stretch())

    def on_attention(self, rate: float) -> None:
        if rate > VANISHING_RATE * 2:
            self.operators.add("native_dropout")
            self._hidden_mask = True

    def on_draw(self, name: str, arguments: dict[str, Any], drawn: Tensor, result: Any) -> None:
        stretch = self._stretches[-1]
        self.operators.add(name)
        if is_seed_request(name, arguments):
            stretch.seeds[drawn.device.type] = drawn.clone()
        elif _is_vanishing(name, arguments):
            self._spoilt |= arguments["p"] == VANISHING_RATE and not drawn.all()
        elif name in _MASK_OPERATORS:
            stretch.draws.append((tuple(drawn.shape), Draw(mask=drawn.bool().cpu().clone())))
        else:
            draw = Draw(values=drawn.cpu().clone(), distribution=_distribution(name))
            stretch.draws.append((tuple(drawn.shape), draw))

    def tape(self, *, live: bool, reading: Reading = "keeps high") -> Tape:
        if self._hidden_mask:
            raise ReplayError("a fused attention kernel drew a dropout mask outside any graph")
        tape = Tape(live=live, spoilt=self._spoilt)
        for stretch in self._stretches:
            pending: dict[Shape, list[Draw]] = defaultdict(list)
            for shape, draw in (*self._regenerate(stretch, tape), *stretch.draws):
                pending[shape].append(draw)
            for site in stretch.sites if live else ():
                mask = _take_mask(site, pending[site.shape], reading, tape) if site.live else None
                tape.draws[site.shape].append(Draw(mask))
            for shape, rest in pending.items():
                tape.draws[shape].extend(rest)
        return tape

    @staticmethod
    def _regenerate(stretch: _Stretch, tape: Tape) -> Iterator[tuple[Shape, Draw]]:
        for recipe in sorted(stretch.recipes, key=lambda recipe: recipe.seed_index):
            seeds = stretch.seeds.get(recipe.device_type)
            if seeds is None:
                continue
            if recipe.threshold == VANISHING_RATE:
                if prod(recipe.size) > _FEW_ENOUGH_TO_TRUST:
                    tape.spoilt |= not recipe.regenerate(seeds).all()
            else:
                drawn = recipe.regenerate(seeds).cpu()
                numbers = Draw(values=drawn, distribution=recipe.distribution)
                yield recipe.shape, Draw(mask=drawn) if recipe.comparison else numbers


def _take_mask(site: Site, draws: list[Draw], reading: Reading, tape: Tape) -> Tensor:
    masks = [index for index, draw in enumerate(draws) if draw.mask is not None]
    uniform = [index for index, draw in enumerate(draws) if draw.distribution == "rand"]
    mask = None
    if masks:
        mask = draws.pop(masks[0]).mask
    elif uniform and (values := draws.pop(uniform[0]).values) is not None:
        tape.ambiguous = True
        mask = values > site.rate if reading == "keeps high" else values < 1 - site.rate
    elif reading != "draws nothing":
        raise MissingMaskError(f"the mask of a dropout of shape {site.shape} was not found")
    if mask is not None and _has_rate(mask, site.rate):
        return mask
    # What a right dropout might have drawn, so that a wrong one shows in the results.
    return torch.rand(site.shape, generator=torch.Generator().manual_seed(0)) > site.rate


def _has_rate(mask: Tensor, rate: float) -> bool:
    count = mask.numel()
    chance = 7 * sqrt(count * rate * (1 - rate)) + 3
    rounding = count / 200  # Of a threshold in bfloat16.
    return abs(int(mask.sum()) - count * (1 - rate)) <= chance + rounding


class Player(_Watcher):
    """Replaces what an uncompiled run draws with what is on the tape."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.dropouts: Counter[str] = Counter()
        """How many were `live`, and how many `vanishing`."""
        self._live = tape.live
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
        if _is_vanishing(name, arguments):
            if arguments["p"] == VANISHING_RATE:  # It too drops an element now and then.
                drawn.fill_(True)
                result[0].copy_(arguments["input"])
            return
        draw = self._next(drawn)
        recorded = draw.mask if name in _MASK_OPERATORS else draw.values
        if recorded is None or {draw.distribution, _distribution(name)} == {"rand", "randn"}:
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
        return self._left[tuple(like.shape)].popleft()


class _DropoutPlayer(TorchFunctionMode):
    """Works above the dispatcher, where dropout looks the same on each device and in each dtype."""

    def __init__(self, player: Player) -> None:
        super().__init__()
        self._player = player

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
