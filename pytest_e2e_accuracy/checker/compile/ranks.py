"""Makes the compiled run on real ranks. They compile and run; this process judges."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.compile.rank_processes import Rank, waiting_ranks
from pytest_e2e_accuracy.checker.failures import failed_attempt
from pytest_e2e_accuracy.checker.hardware import devices
from pytest_e2e_accuracy.checker.hardware.allocator import Allocator
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.mixed import named_weights
from pytest_e2e_accuracy.checker.plan import NotApplicableError, Plan
from pytest_e2e_accuracy.checker.progress import Progress
from pytest_e2e_accuracy.checker.randomness.torch_state import float32_products
from pytest_e2e_accuracy.checker.reference.reduced import by_rank
from pytest_e2e_accuracy.result import Attempt
from pytest_e2e_accuracy.suites.workload import Workload
from pytest_e2e_accuracy.supervision import CONTEXT, Supervision
from pytest_e2e_accuracy.torch_compat import precompiled
from pytest_e2e_accuracy.variants import processes

Build = Callable[[Case], Workload]


@dataclass
class Order:
    case: Case
    plan: Plan
    """Without its model, which may not be picklable. Each rank builds its own."""
    state: dict[str, Tensor]
    """Building a model again need not give the same bits."""
    own_cards: bool
    threads: int

    @classmethod
    def of(cls, case: Case, plan: Plan, own_cards: bool = False) -> Order:
        state = {name: tensor.detach() for name, tensor in named_weights(plan.module)}
        return cls(
            case, replace(plan, module=nn.Module()), state, own_cards, torch.get_num_threads()
        )

    def rebuilt(self, build: Build, device: torch.device) -> Plan:
        case = replace(self.case, device=str(device))
        module = Plan.of(build(case), case, self.plan.compilation, device).module
        for alter in self.plan.alterations:
            module = alter(module)
        for name, tensor in named_weights(module):
            tensor.data = self.state[name]
        return replace(self.plan, module=module, device=device)


@contextmanager
def compiled_on_ranks(
    case: Case, build: Build, progress: Progress
) -> Iterator[Callable[[Plan], CompiledRun]]:
    """Enter this before any operator runs, while the process can still fork."""
    if not dist.is_available():
        raise NotApplicableError("this torch was built without torch.distributed")
    supervision, count = progress.supervision, processes(case)
    limits = Supervision(supervision.evidence, card_memory=supervision.card_memory)

    def run(plan: Plan) -> CompiledRun:
        cards = 0 if plan.device == devices.CPU else devices.card_count(plan.device)
        own_cards = cards >= count and ":" not in case.device
        _collectives(plan.device, own_cards)
        order = Order.of(replace(case, size=progress.size), plan, own_cards)
        progress.turns.begin("compiled")
        answers, peaks = zip(*ranks.run(order), strict=True)
        progress.turns.count_elsewhere(max(peaks) if own_cards else sum(peaks))
        ours = partial(replace, module=plan.module, device=plan.device)
        runs: tuple[CompiledRun, ...] = tuple(
            replace(answer, plan=ours(answer.plan)) for answer in answers
        )
        calls = zip(*(run.observations for run in runs), strict=True)
        return replace(
            runs[0],
            observations=[by_rank(observations) for observations in calls],
            counts=min((run.counts for run in runs), key=lambda counts: counts["graphs"]),
            ranks=runs,
        )

    with waiting_ranks(count, partial(_work, build, limits), supervision.may_fork) as ranks:
        yield run


def _work(
    build: Build, limits: Supervision, rank: Rank, order: Order
) -> tuple[CompiledRun, int] | Attempt:
    """Also returns its peak on the card."""
    try:
        device = _join(limits, rank, order)
        calls = order.plan.calls_by_rank[rank.number]
        plan = replace(order.rebuilt(build, device), calls=calls)
        with float32_products(plan.precision.tf32):
            rank.phase = "eager"
            _run_uncompiled(plan)
            rank.phase = "compiled"
            compiled = Compiler(plan.compilation, limits, Turns(), _on_any_rank).run(plan)
        # A rank that left now could break a collective that another has not finished.
        _on_any_rank(False)
        note = f"{dist.get_world_size()} ranks took {len(calls)} steps over {dist.get_backend()}."
        plan = replace(compiled.plan, module=nn.Module()).with_notes(note)
        peak = 0 if device == devices.CPU else Allocator(device).peak() + CONTEXT
        return replace(compiled, plan=plan), peak
    except Exception as error:
        return failed_attempt(error, rank.phase)


def _run_uncompiled(plan: Plan) -> None:
    """What DDP, FSDP or DTensor refuses by itself is not the compiler's fault."""
    compilation, instance = replace(plan.compilation, uses_dynamo=False), plan.instance()
    no_compiler = Compiler(compilation, Supervision(), Turns())
    instance.forward = compilation.entry(instance.module, no_compiler)
    with precompiled.ignored():
        for call in plan.calls:
            instance.run(call)


def _join(limits: Supervision, rank: Rank, order: Order) -> torch.device:
    """Takes a device and joins the group."""
    backends.import_modules(order.case.imports)
    torch.set_num_threads(1)
    device, limit, count = order.plan.device, limits.card_memory, processes(order.case)
    if order.own_cards:
        index = (device.index + rank.number) % devices.card_count(device)
        device = torch.device(device.type, index)
    elif limit is not None:
        limit //= count
    device = devices.claim_card(device, None, limit)
    limits.evidence = limits.evidence and limits.evidence / f"rank-{rank.number}"
    # Otherwise gloo looks up the machine's name, and listens on the network.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    meeting = f"file://{rank.folder / 'store'}"
    collectives = _collectives(device, order.own_cards)
    dist.init_process_group(collectives, meeting, rank=rank.number, world_size=count)
    return device


def _collectives(device: torch.device, own_cards: bool) -> str:
    name = dist.Backend.default_device_backend_map.get(device.type, "") if own_cards else "gloo"
    if device.type not in dist.Backend.backend_capability.get(name, ()):
        if own_cards:
            raise NotApplicableError(f"torch.distributed has no collectives for {device.type}")
        raise NotApplicableError(f"ranks cannot share one {device.type}: each needs a card")
    return name


def _on_any_rank(happened: bool) -> bool:
    everywhere = [False] * dist.get_world_size()
    dist.all_gather_object(everywhere, happened)
    return any(everywhere)
