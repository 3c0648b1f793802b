"""Records the random numbers that a run draws, also inside Inductor's kernels."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import prod, sqrt
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model.arithmetic import arithmetic_of
from pytest_e2e_accuracy.checker.randomness.dropout_sites import VANISHING_RATE, Site
from pytest_e2e_accuracy.checker.randomness.inductor_draws import Recipe, is_seed_request
from pytest_e2e_accuracy.checker.randomness.tape import (
    MASK_OPERATORS,
    Draw,
    MissingMaskError,
    Reading,
    ReplayError,
    Shape,
    Tape,
    Watcher,
    distribution_of,
    is_vanishing,
    undo_stray_drops,
)
from pytest_e2e_accuracy.checker.randomness.unused_draws import DrawSite
from pytest_e2e_accuracy.torch_compat.draw_order import Origin, graph_order, origin_of_draw
from pytest_e2e_accuracy.torch_compat.operators import named_arguments, operator_name

# A draw is exactly zero, and so dropped at any rate, once in 2**31.
_FEW_ENOUGH_TO_TRUST = 100_000


@dataclass
class _Stretch:
    """What was drawn in one run of a graph, or between two."""

    sites: Sequence[Site] = ()
    recipes: Sequence[Recipe] = ()
    draw_sites: Sequence[DrawSite] = ()
    seeds: dict[str, tuple[Tensor, torch.device]] = field(default_factory=dict)
    """On the host: the memory of a CUDA graph may hold nothing of ours."""
    draws: list[tuple[Shape, Draw]] = field(default_factory=list)
    origins: list[Origin | None] = field(default_factory=list)
    turn: int | None = None

    def add(self, shape: Shape, draw: Draw) -> None:
        self.draws.append((shape, draw))
        self.origins.append(origin_of_draw())


class Recorder(Watcher):
    def __init__(self, pins_draws: bool = False) -> None:
        """With `pins_draws`, the seed reaches only the draws that cannot be recorded."""
        super().__init__()
        self.arithmetic_outside = 0
        """Of any graph."""
        self._pinned = itertools.count() if pins_draws else None
        self._graphs_running = self._turn = 0
        self.operators: set[str] = set()
        """The random operators that ran."""
        self._stretches = [_Stretch()]
        self._hidden_mask = False
        self._spoilt = False

    @contextmanager
    def inside_graph(
        self, sites: Sequence[Site], recipes: Sequence[Recipe], draw_sites: Sequence[DrawSite]
    ) -> Iterator[None]:
        self._turn += 1
        self._stretches.append(_Stretch(sites, recipes, draw_sites, turn=self._turn))
        self._graphs_running += 1
        try:
            yield
        finally:
            self._graphs_running -= 1
            self._stretches.append(_Stretch())

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._pinned and self._can_record(operator, args, kwargs):
            seed = torch.initial_seed()
            torch.manual_seed(next(self._pinned))
            result = super().call(operator, args, kwargs)
            torch.manual_seed(seed + 1)
            return result
        result = super().call(operator, args, kwargs)
        if not self._graphs_running:
            self.arithmetic_outside += arithmetic_of(operator, args, kwargs, result)
        return result

    def _can_record(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        name = operator_name(operator)
        if torch.Tag.nondeterministic_seeded not in operator.tags or "attention" in name:
            return False
        if is_seed_request(name, arguments := named_arguments(operator, args, kwargs)):
            seeds = arguments.get("count") or prod(arguments["size"])
            return bool(seeds <= len(self._stretches[-1].recipes))
        return True

    def drawn(self) -> list[Draw]:
        """Outside Inductor's kernels."""
        return [draw for stretch in self._stretches for _, draw in stretch.draws]

    def on_attention(self, rate: float) -> None:
        if rate > VANISHING_RATE * 2:
            self.operators.add("native_dropout")
            self._hidden_mask = True

    def on_draw(self, name: str, arguments: dict[str, Any], drawn: Tensor, result: Any) -> None:
        stretch = self._stretches[-1]
        self.operators.add(name)
        self._turn += not self._graphs_running
        if is_seed_request(name, arguments):
            stretch.seeds[drawn.device.type] = (drawn.to("cpu", copy=True), drawn.device)
        elif is_vanishing(name, arguments):
            undo_stray_drops(name, arguments, result)
            self._spoilt |= arguments["p"] == VANISHING_RATE and not drawn.all()
        elif name in MASK_OPERATORS:
            stretch.add(tuple(drawn.shape), Draw(mask=drawn.bool().cpu().clone(), turn=self._turn))
        else:
            draw = Draw(values=drawn.cpu().clone(), distribution=distribution_of(name))
            stretch.add(tuple(drawn.shape), replace(draw, turn=self._turn))

    def tape(self, *, live: bool, reading: Reading = "keeps high") -> Tape:
        if self._hidden_mask:
            raise ReplayError("a fused attention kernel drew a dropout mask outside any graph")
        tape = Tape(live=live, spoilt=self._spoilt)
        for stretch in self._stretches:
            pending: dict[Shape, list[Draw]] = defaultdict(list)
            of_libraries = (stretch.draws[position] for position in graph_order(stretch.origins))
            for shape, draw in (*self._regenerate(stretch, tape), *of_libraries):
                pending[shape].append(draw)
                tape.drawn.append(draw)
            for site in stretch.sites if live else ():
                alike = [shape for shape in pending if prod(shape) == prod(site.shape)]
                if site.live and not pending[site.shape] and any(map(pending.get, alike)):
                    raise MissingMaskError(f"a mask of shape {site.shape} may have another shape")
                mask = _take_mask(site, pending[site.shape], reading, tape) if site.live else None
                tape.draws[site.shape].append(Draw(mask, turn=stretch.turn))
            for shape in {site.shape for site in stretch.draw_sites if not site.is_used}:
                uses = [site.is_used for site in stretch.draw_sites if site.shape == shape]
                pending[shape] = _with_those_left_out(pending[shape], uses)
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
                    tape.spoilt |= not recipe.regenerate(*seeds).all()
            else:
                drawn = recipe.regenerate(*seeds).cpu()
                numbers = Draw(values=drawn, distribution=recipe.distribution)
                draw = Draw(mask=drawn) if recipe.comparison else numbers
                yield recipe.shape, replace(draw, turn=stretch.turn)


def _with_those_left_out(draws: list[Draw], uses: Sequence[bool]) -> list[Draw]:
    """Only if just the used ones were drawn."""
    if len(draws) != sum(uses):
        return draws
    drawn = iter(draws)
    return [next(drawn) if is_used else Draw(is_left_out=True) for is_used in uses]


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
    return abs(int(mask.count_nonzero()) - count * (1 - rate)) <= chance + rounding
