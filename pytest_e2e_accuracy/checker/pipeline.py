"""A check from its plan on: the variants, the runs, then one comparison."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.first_run import fitted_to_eager
from pytest_e2e_accuracy.checker.model.key_precision import with_units_of_keys
from pytest_e2e_accuracy.checker.model.stray_weights import with_own_weights
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan, Transform
from pytest_e2e_accuracy.checker.progress import Progress
from pytest_e2e_accuracy.checker.reference.reduced import reference_runs
from pytest_e2e_accuracy.checker.variants.inductor_modes import within_their_contracts
from pytest_e2e_accuracy.checker.verdict import reservations
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion
from pytest_e2e_accuracy.checker.verdict.judge import judge
from pytest_e2e_accuracy.result import Attempt, Proof, Status
from pytest_e2e_accuracy.variants import VARIANTS, parts


def with_variants(plan: Plan, variant: str) -> Plan:
    """Those that change the model come before its first run, and the one that calls it last."""

    def acting_on(what: str) -> list[Transform]:
        return [partial(_apply, name) for name in parts(variant) if VARIANTS[name].acts_on == what]

    prepared = [with_own_weights, *acting_on("model"), fitted_to_eager, with_units_of_keys]
    compiled = [*acting_on("compiler"), *acting_on("caller"), within_their_contracts]
    for transform in (*prepared, *compiled):
        plan = transform(plan)
    if plan.compilation.arguments and not plan.compilation.uses_dynamo:
        return plan.with_notes(f"The arguments of torch.compile do not apply to {variant}.")
    return plan


def carry_out(
    plan: Plan, run_compiled: Callable[[Plan], CompiledRun], progress: Progress
) -> Attempt:
    with progress.phase("compiled"):
        compiled = progress.note(run_compiled(plan))
    progress.notes += reservations.swallowed_failures(compiled)
    lack = reservations.too_little_compiled(compiled)
    if lack and not compiled.counts["graphs"]:
        return Attempt(Status.NOT_COMPILED, lack, phase="compiled")
    with progress.phase("reference"):
        runs = reference_runs(compiled, progress.remarks)
        criterion = Criterion(plan.precision.unit, plan.tolerance)
        turns = Turns() if plan.eager_on_cpu else progress.turns
        judgement = judge(compiled.observations, runs, criterion, turns, compiled.proof)
        overwritten = reservations.overwritten_later(compiled, progress.turns)
        for finding in (*compiled.faults, *reservations.repeated_draws(compiled), *overwritten):
            judgement.add(finding)
        progress.keep_for_inspection(compiled, runs, judgement)
    findings = tuple(judgement.findings.values())
    attempt = Attempt(*judgement.status(), findings, proof=compiled.proof)
    progress.notes += reservations.notes_on(compiled, judgement)
    attempt = _with_effects(attempt, compiled, progress)
    attempt = _lacking(attempt, lack, progress) if lack else attempt
    if attempt.status is not Status.PASS or plan.follow_up is None:
        return attempt
    with progress.phase("eager"):
        plan = progress.in_turn("eager", partial(plan.follow_up, compiled))
    del compiled, runs
    later = carry_out(plan, run_compiled, progress)
    by_key = {finding.key: finding for finding in attempt.findings + later.findings}
    return replace(later, findings=tuple(by_key.values()), proof=_both(attempt.proof, later.proof))


def _both(first: Proof | None, later: Proof | None) -> Proof | None:
    if not (first and later):
        return later
    return replace(
        first,
        kernel_calls=first.kernel_calls + later.kernel_calls,
        kernels_judged=first.kernels_judged + later.kernels_judged,
        places=later.places,
        gap=first.gap or later.gap,
    )


def _apply(name: str, plan: Plan) -> Plan:
    transform: Transform = pkgutil.resolve_name(
        f"{__package__}.variants.{VARIANTS[name].transform}"
    )
    try:
        return transform(plan)
    except NotApplicableError as error:
        raise NotApplicableError(f"{name} does not apply: {error}") from error


def _with_effects(attempt: Attempt, compiled: CompiledRun, progress: Progress) -> Attempt:
    for variant, effect in compiled.plan.effects:
        try:
            progress.notes.append(effect(compiled))
        except NoEffectError as error:
            attempt = _lacking(attempt, f"{variant} had no effect: {error}", progress)
    return attempt


def _lacking(attempt: Attempt, lack: str, progress: Progress) -> Attempt:
    if attempt.status is Status.PASS:
        return replace(attempt, status=Status.NOT_COMPILED, message=lack, phase="compiled")
    progress.notes.append(f"{lack.splitlines()[0]}.")  # A wrong result is the greater news.
    return attempt
