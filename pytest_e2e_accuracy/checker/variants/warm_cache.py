"""Graph caches on, Python floats that change, and then a second process that finds them warm."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.model.first_run import with_call_if_accepted
from pytest_e2e_accuracy.checker.plan import NoEffectError, Plan
from pytest_e2e_accuracy.torch_compat import configs, operators

_FACTORS = (0.75, 0.5, 0.375)
"""Dynamo compiles for one value, then for any, and only then reuses a graph."""


def warm_cache(plan: Plan) -> Plan:
    plan.require_no_hooks()
    usual, inputs = len(plan.calls), plan.calls[0].inputs
    for factor in _FACTORS:
        scaled = list[float]()
        other = operators.map_leaves(partial(_scaled, factor, scaled), inputs)
        plan = (any(scaled) and with_call_if_accepted(plan, other)) or plan
    note = f"Further calls with other Python floats: {len(plan.calls) - usual}."
    # A graph from the cache does not show how its masks are drawn.
    plan = replace(plan, live_dropout=not plan.random_operators, follow_up=_in_a_second_process)
    # That setting is part of the cache's key, and only the first process may park its weights.
    return plan.with_settings(configs.GRAPH_CACHES | configs.BACKWARD_WITH_FORWARD).with_notes(note)


def _scaled(factor: float, scaled: list[float], value: object) -> object:
    if type(value) is not float:
        return value
    scaled.append(value)
    return value * factor


def _in_a_second_process(first: CompiledRun) -> Plan:
    plan = replace(first.plan, follow_up=None, effects=(), arithmetic=0)
    return plan.compiled(in_second_process=True).with_effect("warm_cache", _loaded)


def _loaded(second: CompiledRun) -> str:
    if not (hits := second.counts.get("cache_hits")):
        raise NoEffectError("the second process found no graph in the cache")
    return f"The first process passed. Graphs that a second one loaded from the cache: {hits}."
