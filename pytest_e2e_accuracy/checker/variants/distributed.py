"""Real ranks with different data. They compile and run; this process judges."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun, Compiler
from pytest_e2e_accuracy.checker.failures import failed_attempt
from pytest_e2e_accuracy.checker.hardware import devices
from pytest_e2e_accuracy.checker.hardware.allocator import Allocator
from pytest_e2e_accuracy.checker.model.fresh_inputs import other_samples
from pytest_e2e_accuracy.checker.model.step import Step
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.procedure import NotApplicableError, Procedure
from pytest_e2e_accuracy.checker.randomness.dropout_sites import make_rates_vanish
from pytest_e2e_accuracy.checker.randomness.torch_state import true_float32
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns
from pytest_e2e_accuracy.checker.variants.blocks import find_blocks
from pytest_e2e_accuracy.checker.variants.ranks import Rank, Ranks, waiting_ranks
from pytest_e2e_accuracy.checker.variants.reduced import ReducedRuns, by_rank
from pytest_e2e_accuracy.result import Attempt
from pytest_e2e_accuracy.suites.workload import Footprint
from pytest_e2e_accuracy.supervision import CONTEXT, Supervision

if TYPE_CHECKING:
    from pytest_e2e_accuracy.checker.attempt import Check

STEPS = 3
"""DDP rebuilds its buckets after the first, and a static graph is trusted from the second."""


@dataclass
class Layout:
    """What the rehearsal found out, for every rank to wrap the model alike."""

    blocks: list[str]
    gradient_bytes: dict[str, int]
    has_unused_weights: bool
    is_static: bool
    """Every rank uses the same weights in every step."""


@dataclass
class _Order:
    case: Case
    state: dict[str, Tensor]
    steps: list[list[Step]]
    """By rank."""
    random_operators: set[str]
    layout: Layout
    own_cards: bool


@dataclass
class _Answer:
    compiled: CompiledRun
    steps: list[Step]
    """Their seeds may have moved on."""
    notes: list[str]
    attention: set[str]
    collectives: str
    seen: dict[str, int]
    card_peak: int


class Distributed(Procedure):
    _ranks: Ranks
    _order: _Order
    _answers: list[_Answer]
    _is_pinned: bool
    seen: dict[str, int]
    """What `wrap` has counted as evidence: in a rank its own, and here the least of all ranks."""

    @property
    def layout(self) -> Layout:
        return self._order.layout

    def require(self, layout: Layout) -> None:
        """Raises `NotApplicableError` for a model that cannot be wrapped."""

    def wrap(self, module: nn.Module, backend: Backend | None) -> Callable[..., Any]:
        """Runs in a rank, first without a backend and then with one."""
        raise NotImplementedError

    @contextmanager
    def session(self, check: Check) -> Iterator[None]:
        if not dist.is_available():
            raise NotApplicableError("this torch was built without torch.distributed")
        supervision, self._is_pinned = check.supervision, ":" in check.case.device
        remote = copy.copy(check)
        remote.inspection, remote.procedure = None, type(self)(self.case)
        remote.supervision = Supervision(supervision.evidence, card_memory=supervision.card_memory)
        with waiting_ranks(
            self.case.ranks, partial(_work, remote), supervision.may_fork
        ) as self._ranks:
            yield

    def footprint(self, plain: Footprint) -> Footprint:
        # Each rank has weights and gradients, and buckets as large as the gradients.
        ranks = self.case.ranks
        return replace(
            plain,
            parameters=plain.parameters * ranks * 3 // 2,
            activations=plain.activations * ranks,
        )

    def rehearse(self, subject: Subject) -> None:
        subject.rehearse()
        steps = _steps_by_rank(subject, self.case.ranks)
        subject.steps = steps[0]
        weights = {name: p for name, p in subject.module.named_parameters() if p.requires_grad}
        used = set()
        for own_steps in steps:
            instance = subject.instance()
            for observation in map(instance.run, own_steps):
                used.add(frozenset(name for name in weights if f"{name}.grad" in observation))
        layout = Layout(
            find_blocks(subject),
            {name: weights[name].nbytes for name in frozenset().union(*used)},
            has_unused_weights=used != {frozenset(weights)},
            is_static=len(used) == 1,
        )
        if not layout.gradient_bytes:
            raise NotApplicableError("the model has no gradients to reduce")
        self.require(layout)
        cards = 0 if subject.device.type == "cpu" else torch.accelerator.device_count()
        own_cards = cards >= self.case.ranks and not self._is_pinned
        state, draws = _state(subject.module), subject.random_operators
        self._order = _Order(self.case, state, steps, draws, layout, own_cards)

    def run(self, compiler: Compiler, subject: Subject) -> CompiledRun:
        compiler.turns.begin("compiled")
        answers: list[_Answer] = self._ranks.run(self._order)
        self._answers = answers
        self.seen = {name: min(answer.seen[name] for answer in answers) for name in answers[0].seen}
        first, runs = answers[0], [answer.compiled for answer in answers]
        subject.notes += first.notes
        subject.attention["compiled"] = first.attention
        if not first.compiled.tapes[0].live:
            make_rates_vanish(subject.module)
        calls = zip(*(run.observations for run in runs), strict=True)
        peaks = [answer.card_peak for answer in answers]
        compiler.turns.count_elsewhere(max(peaks) if self._order.own_cards else sum(peaks))
        return replace(
            first.compiled,
            observations=[by_rank(observations) for observations in calls],
            counts=min((run.counts for run in runs), key=lambda counts: counts["graphs"]),
        )

    def compile(self, module: nn.Module, backend: Backend) -> Callable[..., Any]:
        return self.wrap(module, backend)

    def on_any_rank(self, happened: bool) -> bool:
        everywhere = [False] * dist.get_world_size()
        dist.all_gather_object(everywhere, happened)
        return any(everywhere)

    def reference_runs(self, subject: Subject, compiled: CompiledRun) -> list[ReferenceRuns]:
        def of_rank(answer: _Answer, call: int) -> ReferenceRuns:
            return ReferenceRuns(replace(subject, steps=answer.steps), answer.compiled.tapes, call)

        return [
            ReducedRuns(
                subject, compiled.tapes, call, ranks=[of_rank(a, call) for a in self._answers]
            )
            for call in range(STEPS)
        ]

    def summary(self) -> str:
        return f"{len(self._answers)} ranks took {STEPS} steps over {self._answers[0].collectives}."


def _steps_by_rank(subject: Subject, ranks: int) -> list[list[Step]]:
    pool = subject.steps
    while len(pool) < max(ranks, STEPS):
        if not subject.try_step(other_samples(pool[-1].inputs)):
            subject.add_step(pool[-2].inputs)

    def step_of(rank: int, call: int) -> Step:
        step = pool[(call + rank) % len(pool)].reseeded(pool[0].seed + 100 * rank + call)
        # So that even a mean loss over the same samples gives neighbours other gradients.
        step.gradient_scale /= 1 + rank % 2
        return step

    return [[step_of(rank, call) for call in range(STEPS)] for rank in range(ranks)]


def _work(check: Check, rank: Rank, order: _Order) -> _Answer | Attempt:
    try:
        check.case = _join(check, rank.number, rank.folder, order)
        subject = check.rebuilt_subject()
        with torch.no_grad():
            for name, tensor in _state(subject.module).items():
                tensor.copy_(order.state[name])
        subject.steps, subject.random_operators = order.steps[rank.number], order.random_operators
        procedure = check.procedure
        assert isinstance(procedure, Distributed)
        procedure.case, procedure._order = check.case, order
        with true_float32():
            rank.phase = "eager"  # What DDP or FSDP refuses by itself is not the compiler's fault.
            instance = subject.instance()
            instance.forward = procedure.wrap(instance.module, None)
            for step in subject.steps:
                instance.run(step)
            del instance
            rank.phase = "compiled"
            with check.compiler().fresh() as compiler:
                compiled = compiler.run(subject)
        peak = 0 if subject.device.type == "cpu" else Allocator(subject.device).peak() + CONTEXT
        attention, collectives = subject.attention["compiled"], str(dist.get_backend())
        # A rank that left now could break a collective that another has not finished.
        procedure.on_any_rank(False)
        return _Answer(
            compiled, subject.steps, subject.notes, attention, collectives, procedure.seen, peak
        )
    except Exception as error:
        return failed_attempt(error, rank.phase)


def _join(check: Check, rank: int, folder: Path, order: _Order) -> Case:
    """Takes a device and joins the group. Returns the case as this rank runs it."""
    supervision, ranks = check.supervision, order.case.ranks
    backends.import_modules(order.case.imports)
    torch.set_num_threads(1)
    device, limit, collectives = torch.device(order.case.device), supervision.card_memory, "gloo"
    if order.own_cards:
        device = torch.device(device.type, (device.index + rank) % torch.accelerator.device_count())
        collectives = dist.get_default_backend_for_device(device)
    elif limit is not None:
        limit //= ranks
    device = devices.claim_card(device, None, limit)
    supervision.evidence = supervision.evidence and supervision.evidence / f"rank-{rank}"
    # Otherwise gloo looks up the machine's name, and listens on the network.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    meeting = f"file://{folder / 'store'}"
    dist.init_process_group(collectives, meeting, rank=rank, world_size=ranks)
    return replace(order.case, device=str(device))


def _state(module: nn.Module) -> dict[str, Tensor]:
    """Building a model again need not give the same bits."""
    return {name: t.detach() for name, t in (*module.named_parameters(), *module.named_buffers())}
