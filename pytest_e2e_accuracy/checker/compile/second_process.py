"""Makes one compiled run here and another in a new process, with a cache folder in common."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.compile.rank_processes import Rank, waiting_ranks
from pytest_e2e_accuracy.checker.compile.ranks import Build, Order
from pytest_e2e_accuracy.checker.failures import failed_attempt
from pytest_e2e_accuracy.checker.hardware import devices
from pytest_e2e_accuracy.checker.hardware.allocator import Allocator
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.progress import Progress
from pytest_e2e_accuracy.checker.randomness.torch_state import float32_products
from pytest_e2e_accuracy.result import Attempt
from pytest_e2e_accuracy.supervision import CONTEXT, Supervision
from pytest_e2e_accuracy.torch_compat import inductor

Run = Callable[[Plan], CompiledRun]


@contextmanager
def compiled_twice(case: Case, build: Build, progress: Progress, here: Run) -> Iterator[Run]:
    """Enter this before any operator runs, while the process can still fork."""
    supervision = progress.supervision

    def run(plan: Plan) -> CompiledRun:
        if not plan.compilation.in_second_process:
            with inductor.cache_in(folder):
                return here(plan)
        progress.turns.begin("compiled")
        answers: list[tuple[CompiledRun, int]]
        answers = second.run(Order.of(replace(case, size=progress.size), plan))
        answer, peak = answers[0]
        progress.turns.count_elsewhere(peak)
        return replace(answer, plan=replace(answer.plan, module=plan.module))

    with tempfile.TemporaryDirectory(prefix="graph-cache-") as folder:
        work = partial(_work, build, folder, supervision.card_memory)
        with waiting_ranks(1, work, supervision.may_fork) as second:
            yield run


def _work(
    build: Build, folder: str, card_memory: int | None, process: Rank, order: Order
) -> tuple[CompiledRun, int] | Attempt:
    """Also returns its peak on the card."""
    try:
        backends.import_modules(order.case.imports)
        torch.set_num_threads(order.threads)
        plan = order.rebuilt(build, devices.claim_card(order.plan.device, None, card_memory))
        process.phase = "compiled"
        with float32_products(plan.precision.tf32), inductor.cache_in(folder):
            compiled = Compiler(plan.compilation, Supervision(), Turns()).run(plan)
        peak = 0 if plan.device == devices.CPU else Allocator(plan.device).peak() + CONTEXT
        return replace(compiled, plan=replace(compiled.plan, module=nn.Module())), peak
    except Exception as error:
        return failed_attempt(error, process.phase)
