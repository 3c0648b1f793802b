"""What numbers that agree do not prove: that they were compiled, random, or not all zero."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.held import Held
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.randomness.repeats import has_repeats
from pytest_e2e_accuracy.checker.verdict.judge import Judgement, some
from pytest_e2e_accuracy.result import Finding, Verdict
from pytest_e2e_accuracy.torch_compat import dynamo

_GLANCE = 1024


def repeated_draws(compiled: CompiledRun) -> Iterator[Finding]:
    for run in compiled.ranks or [compiled]:
        by_seed = {c.seed: tape.drawn for c, tape in zip(run.plan.calls, run.tapes, strict=True)}
        if not run.plan.repeats_draws and has_repeats(by_seed.values()):
            note = "the same numbers come at two sites or in two calls, and do not in eager"
            yield Finding("random draws", "draw", Verdict.FAIL, error=math.inf, note=note)


def overwritten_later(compiled: CompiledRun, turns: Turns) -> Iterator[Finding]:
    """Eager's may change too, as a view of a weight or a cache does."""

    def in_eager(plan: Plan) -> dict[str, int]:
        turns.begin("compiled")
        instance = plan.instance()
        held = instance.held = Held()
        for call in plan.calls:
            instance.run(call)
            held.remember({})
        return held.overwritten()

    for run in (run for run in compiled.ranks or [compiled] if run.overwritten):
        excused = turns.run(partial(in_eager, replace(run.plan, module=compiled.plan.module)))
        for key, call in run.overwritten.items():
            if key not in excused:
                note = "a later call overwrote it, and does not in eager"
                kind = "input" if key.startswith("input.") else "output"
                yield Finding(key, kind, Verdict.FAIL, error=math.inf, note=note, call=call)


def too_little_compiled(compiled: CompiledRun) -> str:
    """Empty if it is enough."""
    if compiled.plan.compilation.uses_dynamo and not compiled.counts["graphs"]:
        lack = "torch.compile captured no graph"
    elif (share := compiled.counts.get("compiled_percent", 100)) < 100 * compiled.plan.min_compiled:
        lack = f"only {share}% of the arithmetic ran in compiled graphs: see --e2e-min-compiled"
    else:
        return ""
    return "\n".join([lack, *(f"Dynamo: {refusal}" for refusal in compiled.refusals[:3])])


def swallowed_failures(compiled: CompiledRun) -> Iterator[str]:
    for refusal in filter(dynamo.is_swallowed_failure, compiled.refusals):
        yield f"Dynamo fell back to eager. {refusal}"


def notes_on(compiled: CompiledRun, judgement: Judgement) -> Iterator[str]:
    plan, observations = compiled.plan, (compiled.ranks or [compiled])[0].observations
    if keys := judgement.other_strides:
        yield f"Strides differ from eager's: {some(keys)}."
    if plan.calls[0].training:
        names = [name for name, weight in plan.module.named_parameters() if weight.requires_grad]
        gradients = {
            name: [seen[f"{name}.grad"].value for seen in observations if f"{name}.grad" in seen]
            for name in names
        }
        if keys := [name for name, each in gradients.items() if not each]:
            yield f"No gradient reached {some(keys)}."
        if keys := [name for name, each in gradients.items() if each and all(map(_is_zero, each))]:
            yield f"The gradient is all zero, and so shows little, for {some(keys)}."
    if _should_change_bits(compiled) and judgement.has_eagers_bits:
        yield "Every key has exactly eager's error: the backend may have compiled nothing."


def _is_zero(gradient: Tensor) -> bool:
    return not (gradient.flatten()[:_GLANCE].any() or gradient.any())


def _should_change_bits(compiled: CompiledRun) -> bool:
    """Inductor's code is evidence enough, and the debugging backends are not meant to."""
    backend = compiled.plan.compilation.backend
    is_debugging = isinstance(backend, str) and backend.startswith(("eager", "aot_eager"))
    return compiled.plan.compilation.uses_dynamo and not (compiled.code or is_debugging)
