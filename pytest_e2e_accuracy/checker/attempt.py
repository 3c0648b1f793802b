"""The one door to the check: from a case, and perhaps a model, to an `Attempt`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import torch

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.case import TF32, Case
from pytest_e2e_accuracy.checker import pipeline
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.arguments import compilation_of
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.compile.ranks import compiled_on_ranks
from pytest_e2e_accuracy.checker.compile.second_process import compiled_twice
from pytest_e2e_accuracy.checker.compile.speedups import on_a_roomy_stack
from pytest_e2e_accuracy.checker.failures import failed_attempt
from pytest_e2e_accuracy.checker.hardware import allocator, devices, sizing
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.instance import seed_everything
from pytest_e2e_accuracy.checker.plan import NotApplicableError, Plan, Transform
from pytest_e2e_accuracy.checker.progress import Inspection, Progress
from pytest_e2e_accuracy.checker.randomness.torch_state import float32_products, restored_generators
from pytest_e2e_accuracy.result import Attempt, Status
from pytest_e2e_accuracy.suites.workload import Footprint, Workload
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat import configs
from pytest_e2e_accuracy.variants import obstacle, parts, rows


@dataclass(frozen=True)
class Given:
    """What a caller has in hand, and a `Case` cannot hold."""

    workload: Workload | None = None
    """Takes the place of the suite's."""
    backend: str | backends.Backend | None = None
    compile: Mapping[str, Any] | None = None
    transform: Transform | None = None
    """Gets the plan after the variants."""


def check_case(
    case: Case,
    supervision: Supervision,
    given: Given | None = None,
    inspection: Inspection | None = None,
) -> Attempt:
    if reason := obstacle(case):
        return Attempt(Status.SKIPPED, reason, seed=case.seed)
    progress = Progress(supervision, inspection)
    progress.size = "" if case.size == "auto" else case.size
    try:
        with restored_generators():
            attempt = on_a_roomy_stack(lambda: _check(case, given or Given(), progress))
    except Exception as error:
        if inspection:
            inspection.error = error
        attempt = failed_attempt(error, progress.current_phase)
    return progress.completed(attempt, case.seed)


def _check(case: Case, given: Given, progress: Progress) -> Attempt:
    supervision, build = progress.supervision, partial(_build, given.workload)

    def compiled_here(plan: Plan) -> CompiledRun:
        return Compiler(plan.compilation, supervision, progress.turns).run(plan)

    with ExitStack() as stack:
        run_compiled: Callable[[Plan], CompiledRun] = compiled_here
        if any(row.has_ranks for row in rows(case.variant)):
            run_compiled = stack.enter_context(compiled_on_ranks(case, build, progress))
        elif "warm_cache" in parts(case.variant):
            run_compiled = stack.enter_context(compiled_twice(case, build, progress, compiled_here))
        case, sized = _make_room(case, given, progress)
        with progress.phase("build"):
            compilation = compilation_of(given.backend or case.backend, case.options, given.compile)
            compilation = replace(compilation, proves=not case.end_to_end_only)
            plan = progress.in_turn(
                "build", lambda: Plan.of(build(case), case, compilation, sized.reference_device)
            )
            progress.start(plan := plan.with_notes(sized.note))
        stack.enter_context(float32_products(plan.precision.tf32))
        with progress.phase("eager"):
            plan = progress.in_turn("eager", partial(pipeline.with_variants, plan, case.variant))
            progress.start(plan)
        if sized.is_a_guess and progress.turns.stages:
            progress.turns.needs |= sizing.needs_after_eager(
                plan, case, progress.turns.peak("eager")
            )
        plan = given.transform(plan) if given.transform else plan
        return pipeline.carry_out(plan, run_compiled, progress)


def _make_room(case: Case, given: Given, progress: Progress) -> tuple[Case, sizing.Sizing]:
    """Settles the size and the devices, and waits until the machine has room for them."""
    supervision = progress.supervision
    if "eager_device" in parts(case.variant):  # A suspect costs up to 64 more runs on the CPU.
        size = "shallow" if case.size == "auto" and not case.pretrained else case.size
        case = replace(case, reference_device="cpu", size=size)
    with progress.phase("build"):
        backends.import_modules(case.imports)
        device = devices.indexed(devices.resolve_device(case.device), supervision.card)
        case = replace(case, device=str(device))
        limits = Supervision(
            card_memory=supervision.card_memory
            or max(devices.card_memories(device).values(), default=0),
            host_memory=supervision.host_memory or psutil.virtual_memory().total,
            card_is_integrated=supervision.card_is_integrated
            or (supervision.card is None and devices.is_integrated(device)),
            measured=supervision.measured,
            sizes_too_large=supervision.sizes_too_large,
        )
        footprint = None if given.workload else _footprint_of(case)
        size_for = partial(sizing.size_case, case, footprint, device, supervision=limits)
        # Until it is admitted, it must not touch the card: a context takes memory too.
        assumed = devices.CPU if case.reference_device == "cpu" else device
        sized = size_for(assumed)
    supervision.enter_phase("build", sized.size)
    if cores := supervision.admit(sized.needs["host"], sized.needs.get("card", 0)):
        torch.set_num_threads(cores)
        if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
            configs.set_compile_threads(cores)
    with progress.phase("build"):
        devices.claim_card(device, None, supervision.card_memory)
        if case.dtype == TF32:
            _require_tf32(device)
        reference = devices.resolve_reference_device(case.reference_device, device)
        sized = sized if reference == assumed else size_for(reference)
    if sized.can_shrink:
        supervision.offer("smaller")
    progress.size = sized.size
    progress.turns = Turns(supervision, allocator.allocator_of(device, supervision), sized.needs)
    return replace(case, size=sized.size), sized


def _require_tf32(device: torch.device) -> None:
    with float32_products(tf32=True):
        if not devices.multiplies_in_tf32(device):
            raise NotApplicableError(
                f"tf32 does not apply: {device} does not multiply in TF32, even when allowed to"
            )


@runs_their_code
def _footprint_of(case: Case) -> Callable[[Case], Footprint] | None:
    return getattr(importlib.import_module(case.builder), "footprint", None)


@runs_their_code
def _build(given: Workload | None, case: Case) -> Workload:
    seed_everything(case.seed)
    workload: Workload = given or importlib.import_module(case.builder).build(case)
    return workload
