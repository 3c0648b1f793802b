"""Counts the layers whose weights reach a compiled graph, as evidence of a variant's effect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.backends import telling
from pytest_e2e_accuracy.checker.compile.compilation import Entry
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.plan import Plan

Finder = Callable[[nn.Module], list[nn.Module]]


def counting_layers(plan: Plan, name: str, find: Finder) -> Plan:
    """`find` gets the compiled run's model, as it is called."""
    return plan.with_watcher(partial(_counting, name, find))


def compiled_layers(compiled: CompiledRun, name: str) -> int:
    """On the rank that has the fewest."""
    return min(run.tally.total(name) for run in compiled.ranks or [compiled])


@contextmanager
def _counting(name: str, find: Finder, plan: Plan, compiler: Compiler) -> Iterator[None]:
    waiting = set[nn.Module]()
    wrap_backend, wrap_entry = compiler.wrap_backend, compiler.wrap_entry

    @runs_their_code
    def enter(entry: Entry, module: nn.Module, compiler: Compiler) -> Callable[..., Any]:
        forward = entry(module, compiler)
        waiting.clear()
        waiting.update(find(module))
        return forward

    def note(args: Sequence[Any]) -> None:
        # The weights are looked up each time, since FSDP swaps them.
        given = set(map(id, args))
        ran = {layer for layer in waiting if not given.isdisjoint(map(id, layer.parameters()))}
        waiting.difference_update(ran)
        compiler.tally.add(name, len(ran))

    compiler.wrap_backend = lambda backend: telling(wrap_backend(backend), note)
    compiler.wrap_entry = lambda entry: partial(enter, wrap_entry(entry))
    yield
