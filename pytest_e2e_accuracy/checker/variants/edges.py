"""More calls on inputs at the boundaries, and calls that must be refused as eager refuses them."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import is_ours
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.model.call import Call
from pytest_e2e_accuracy.checker.model.edge_inputs import floats_of, out_of_range, valid_edges
from pytest_e2e_accuracy.checker.model.first_run import with_call_if_accepted
from pytest_e2e_accuracy.checker.model.instance import Instance, Observation, on_host
from pytest_e2e_accuracy.checker.model.tensors import named_tensors
from pytest_e2e_accuracy.checker.plan import Challenge, NotApplicableError, Plan
from pytest_e2e_accuracy.result import Finding, Verdict
from pytest_e2e_accuracy.suites.workload import Inputs

_MORE_THAN_ROUNDING = 0.1
"""Of a gradient's size, between two runs of the same code."""


def edges(plan: Plan) -> Plan:
    usual, refused, first = len(plan.calls), 0, plan.calls[0]
    # On a card, a kernel that refuses a float takes the whole context with it.
    on_cpu = replace(plan, device=CPU)
    asks_the_cpu = plan.device != CPU and floats_of(first.inputs) and _runs(on_cpu, first.inputs)
    for edge, inputs in valid_edges(plan.calls[0].inputs, _vocabularies(plan)):
        is_safe = not asks_the_cpu or _runs(on_cpu, inputs)
        longer = with_call_if_accepted(plan, inputs, edge) if is_safe else None
        plan, refused = longer or plan, refused + (longer is None)
    plan = replace(plan, challenges=tuple(_challenges(plan)))
    if not (tried := len(plan.calls) - usual) and not plan.challenges:
        raise NotApplicableError("eager takes no input at a boundary")
    return plan.with_effect("edges", partial(_effect, tried, refused))


def _runs(plan: Plan, inputs: Inputs) -> bool:
    forward = replace(plan.calls[0], inputs=inputs, training=False)
    return not isinstance(_outcome(plan.instance(), forward), str)


def _effect(tried: int, refused: int, compiled: CompiledRun) -> str:
    challenges = len(compiled.plan.challenges)
    return (
        f"Inputs at a boundary: {tried}, without {refused} that eager cannot take."
        f" Calls that had to be refused: {challenges}."
    )


def _vocabularies(plan: Plan) -> dict[str, int]:
    instance, sizes = plan.instance(), dict[str, int]()
    given = dict(named_tensors(plan.calls[0].inputs, "input"))

    def note(table: Any, args: tuple[Any, ...]) -> None:
        for key, tensor in given.items():
            if args and _are_the_same_ids(args[0], tensor):
                sizes[key] = min(sizes.get(key, table.num_embeddings), table.num_embeddings)

    for part in instance.module.modules():
        if isinstance(part, nn.Embedding):
            part.register_forward_pre_hook(note)
    instance.run(plan.calls[0])
    return sizes


def _are_the_same_ids(looked_up: Tensor, given: Tensor) -> bool:
    is_alike = looked_up.dtype == given.dtype and given.layout == torch.strided
    return is_alike and torch.equal(looked_up.cpu().flatten(), given.flatten())


def _challenges(plan: Plan) -> Iterator[Challenge]:
    first = plan.calls[0]
    # On a card, a kernel's refusal takes the whole context with it.
    for edge, inputs in out_of_range(first.inputs) if plan.device == CPU else ():
        call = replace(first, inputs=inputs, edge=edge)
        refusal = _outcome(plan.instance(), call)
        # A kernel that meets a wrong index on several threads refuses it by aborting the process.
        if isinstance(refusal, str) and "index" not in refusal.lower():
            yield Challenge(edge, call, partial(_must_refuse, refusal))
    for key in floats_of(first.inputs) if first.training else ():
        if isinstance(refusal := _outcome(plan.instance(), first, key), str):
            judge = partial(_must_refuse_or_not_care, refusal)
            yield Challenge(f"{key} changed before backward", first, judge, overwritten=key)


def _must_refuse(refusal: str, challenge: Challenge, compiled: Instance) -> Finding | None:
    is_refused = isinstance(_outcome(compiled, challenge.call), str)
    return None if is_refused else _finding(challenge.key, refusal)


def _must_refuse_or_not_care(
    refusal: str, challenge: Challenge, compiled: Instance
) -> Finding | None:
    """A compiler that has saved something else for backward is right not to refuse."""
    call, key = challenge.call, challenge.overwritten
    usual, again, changed = (_outcome(compiled, call, each) for each in ("", "", key))
    if isinstance(usual, str) or isinstance(again, str) or isinstance(changed, str):
        return None
    for name in (name for name, seen in usual.items() if seen.kind == "gradient"):
        value, *others = (run[name].value.cpu().double() for run in (usual, again, changed))
        # A model with state moves on by itself, and a gradient that should be zero is all noise.
        drift, jump = (float(torch.dist(value, other)) for other in others)
        if jump > _MORE_THAN_ROUNDING * float(value.norm()) + 10 * drift:
            return _finding(challenge.key, refusal)
    return None


def _outcome(instance: Instance, call: Call, overwritten: str = "") -> Observation | str:
    """The text of a refusal, if there is one."""

    def overwrite(inputs: Inputs) -> None:
        tensor: Tensor | None = dict(named_tensors(inputs, "input")).get(overwritten)
        if tensor is not None:
            tensor.detach().mul_(-1).add_(0.5)

    try:
        return on_host(instance.run(call, before_backward=overwrite))
    except Exception as error:
        if is_trouble(error) or is_ours(error):
            raise
        return textwrap.shorten(f"{type(error).__name__}: {error}", 100, placeholder="...")


def _finding(what: str, refusal: str) -> Finding:
    note = f"accepted, where eager raises {refusal}"
    return Finding(what, "refusal", Verdict.FAIL, error=math.inf, note=note)
