"""Finds a wrong factor on one term of a kernel's result, which the result's rounding would hide.

Such a fault moves every element along that term, and rounding does not. So the error is projected
on the term's share of the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, permutations
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.checker.model.quantised import is_float8
from pytest_e2e_accuracy.checker.model.tensors import is_strided
from pytest_e2e_accuracy.checker.proof.draws import Draws
from pytest_e2e_accuracy.checker.proof.evaluation import InFloat64
from pytest_e2e_accuracy.checker.proof.final_graph import Piece, name_of
from pytest_e2e_accuracy.checker.proof.wide import Wide
from pytest_e2e_accuracy.checker.verdict.criterion import EAGER_FACTOR
from pytest_e2e_accuracy.result import Finding, Verdict

_OPERANDS = {"add": (0, 1), "sub": (0, 1), "where": (1, 2)}
_DOMINANT = 2.0
"""A fault in a term that is so many times the other shows in their sum."""
_LEAST_FAULT = 0.01
"""Of a term. Rounding to bfloat16 can change all of it by 0.4%."""
_SHARP_ENOUGH = 1e-4
"""A result with a tighter bound is left at that."""
_STANDARD_ERRORS = 6.0
_STANDARD_ERRORS_OF_A_FIT = 4.0
"""Enough where the wrong factor also tells which elements are rounded the other way."""
_STEP = 2.0**-5
_MOST_ELEMENTS = 2**20
Values = Mapping[fx.Node, Any]


class Term(NamedTuple):
    node: fx.Node
    position: int

    def __str__(self) -> str:
        return f"{self.node.args[self.position]} in {self.node}"


class Share(NamedTuple):
    """What one term gives to one of a kernel's results."""

    result: fx.Node
    term: str
    value: Tensor


class NotingTerms(InFloat64):
    def __init__(self, draws: Draws, wide: Wide) -> None:
        super().__init__(draws, wide)
        self._sizes: dict[fx.Node, dict[int, Tensor]] = {}

    def small_terms(self, piece: Piece) -> Iterator[Term]:
        indices = leading_to_integers(piece)
        for node, sizes in self._sizes.items():
            for position, other in () if node in indices else permutations(sizes):
                if 0 < float(sizes[position]) < _DOMINANT * float(sizes[other]):
                    yield Term(node, position)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        operands = {n: a for n, a in enumerate(args) if n in _OPERANDS.get(name_of(node), ())}
        if len(operands) == 2 and all(map(is_rounded, operands.values())):
            self._sizes[node] = {n: _thinned(a).abs().mean() for n, a in operands.items()}
        return super()._call(node, args, kwargs)


class WithLargerTerm(InFloat64):
    def __init__(self, draws: Draws, wide: Wide, term: Term) -> None:
        super().__init__(draws, wide)
        self._term = term

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node is self._term.node:
            at = self._term.position
            args = (*args[:at], args[at] * (1 + _STEP), *args[at + 1 :])
        return super()._call(node, args, kwargs)


class TermCheck:
    def __init__(self, real: Values, exact: Values, tolerance: float) -> None:
        self._real, self._tolerance = real, tolerance
        self._exact = _all_thinned(exact, (node for node in exact if is_rounded(real[node])))

    def failures(
        self,
        findings: Mapping[fx.Node, Finding],
        terms: Iterable[Term],
        with_larger: Callable[[Term], Values],
        samples: Iterable[Values],
    ) -> dict[fx.Node, Finding]:
        """`samples` are right but for rounding, and the first rounds only its constants.

        They are read only if there is a suspect.
        """
        nodes = [node for node in self._exact if _may_hide_a_term(findings[node])]
        real, sampled = _all_thinned(self._real, nodes), list[Values]()
        noisy = [node for node in nodes if (findings[node].resolution or 0) > _LEAST_FAULT]
        wholes = (Share(node, "the whole result", _finite(self._exact[node])) for node in noisy)
        failures: list[tuple[float, fx.Node, Finding]] = []
        for node, name, share in chain(wholes, self._shares(nodes, terms, with_larger)):
            excess, allowed = self._against_chance(node, real[node], share)
            if (error := abs(excess)) > allowed:
                sampled = sampled or [_all_thinned(sample, nodes) for sample in samples]
                excesses = [self._excess(node, each[node], share)[0] for each in sampled]
                allowed = max(allowed, self._tolerance * _reach_of_rounding(excess, *excesses))
            if error > allowed:
                failure = replace(findings[node], verdict=Verdict.FAIL, scope="term")
                failure = replace(failure, error=error, allowed=allowed, note=name)
                failures.append((error * float(share.norm()), node, failure))
        # Other terms may be partly like the wrong one, which explains the most of the error.
        return {node: failure for _, node, failure in sorted(failures, key=itemgetter(0))}

    def _shares(
        self, nodes: list[fx.Node], terms: Iterable[Term], with_larger: Callable[[Term], Values]
    ) -> Iterator[Share]:
        for term in terms if nodes else ():
            for node, moved in _all_thinned(with_larger(term), nodes).items():
                yield Share(node, str(term), _finite((moved - self._exact[node]) / _STEP))

    def _against_chance(self, node: fx.Node, value: Tensor, share: Tensor) -> tuple[float, float]:
        """The excess and its bound. Among few elements, most of the scatter is the fault itself."""
        excess, doubt = self._excess(node, value, share)
        chance, least = _STANDARD_ERRORS * doubt, _STANDARD_ERRORS_OF_A_FIT * doubt
        if max(_LEAST_FAULT, least) < abs(excess) / self._tolerance <= chance:
            _, left = self._excess(node, value, share, fitted=excess)
            chance = min(chance, max(least, _STANDARD_ERRORS * left))
        return excess, self._tolerance * max(_LEAST_FAULT, chance)

    def _excess(
        self, node: fx.Node, value: Tensor, share: Tensor, fitted: float = 0.0
    ) -> tuple[float, float]:
        """By what part of the term the value is off, beyond `fitted`, and its standard error.

        Both sides are rounded first, since a term below the last bit is rightly lost.
        """
        dtype, exact = self._real[node].dtype, self._exact[node]
        exact = exact + fitted * share if fitted else exact
        along = _finite(value.to(exact.device, dtype).double() - exact.to(dtype).double()) * share
        sums = [along.sum(), along.norm(), share.square().sum()]
        total, spread, whole = torch.stack(sums).tolist()
        return (total / whole, spread / whole) if whole else (0.0, 0.0)


def _reach_of_rounding(excess: float, of_constants: float, *of_samples: float) -> float:
    """On the side of `excess`. A constant rounds one way, by a known step that needs no margin."""
    low, high = sorted((0.0, of_constants))
    noise = max(max(low - each, each - high) for each in of_samples)
    return (high if excess > 0 else -low) + max(_LEAST_FAULT, EAGER_FACTOR * noise)


def leading_to_integers(piece: Piece) -> set[fx.Node]:
    """A larger term could put an index out of bounds, which on a card ends the process."""
    found = set[fx.Node]()
    for node in reversed(piece.computed):
        is_cast = name_of(node) == "convert_element_type" and not is_rounded(node.meta["val"])
        sources = node.all_input_nodes if is_cast or node in found else []
        found.update(source for source in sources if is_rounded(source.meta.get("val")))
    return found


def is_rounded(value: Any) -> bool:
    return is_strided(value) and value.is_floating_point() and not is_float8(value)


def _may_hide_a_term(finding: Finding) -> bool:
    return finding.verdict is Verdict.PASS and (finding.resolution or 0) > _SHARP_ENOUGH


def _finite(value: Tensor) -> Tensor:
    return value.nan_to_num(0, 0, 0)


def _all_thinned(values: Values, nodes: Iterable[fx.Node]) -> dict[fx.Node, Tensor]:
    return {node: _thinned(values[node]).clone() for node in nodes}


def _thinned(value: Tensor) -> Tensor:
    """More elements would cost memory on the card, and find little more."""
    if value.numel() <= _MOST_ELEMENTS:
        return value
    longest = value.shape.index(max(value.shape))
    return value.movedim(longest, 0)[:: math.ceil(value.numel() / _MOST_ELEMENTS)]
