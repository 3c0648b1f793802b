"""From what the compiled run recorded to tapes, and uncompiled runs that play them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.instance import Instance, Observation
from pytest_e2e_accuracy.checker.model.tensors import named_tensors
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.randomness.player import Player
from pytest_e2e_accuracy.checker.randomness.recorder import Recorder
from pytest_e2e_accuracy.checker.randomness.tape import (
    MASK_OPERATORS,
    MissingMaskError,
    Reading,
    Tape,
)

REPLAYABLE = {*MASK_OPERATORS, "rand", "rand_like", "randn", "randn_like"}
"""Those whose numbers can be recovered from Inductor's kernels."""


def replay(
    plan: Plan, tapes: Sequence[Tape], call: int, instance: Instance
) -> tuple[Observation, Player]:
    """Run up to `call`, counted from 0, with the compiled run's random numbers."""
    for index in range(0 if plan.keeps_state else call, call + 1):
        observation: Observation = {}  # Frees the last call's tensors first.
        player = Player(tapes[index])
        with player if plan.bears_modes else nullcontext():
            dropout = player.forward_context(has_dropout=bool(plan.random_operators))
            observation = instance.run(plan.calls[index], dropout)
        player.finish()
    return observation, player


def require_replay(plan: Plan, tapes: Sequence[Tape], turns: Turns) -> None:
    """Raises `ReplayError` while the model can still be compiled another way."""

    def outline(call: int) -> str:
        shapes = [tensor.shape for _, tensor in named_tensors(plan.calls[call].inputs)]
        draws = {shape: len(each) for shape, each in tapes[call].draws.items()}
        return str((shapes, draws))

    outlines = [outline(call) for call in range(len(plan.calls))]
    unlike = sorted(map(outlines.index, set(outlines)))

    def replay_all() -> None:
        turns.begin("replay")
        with plan.weights.on_card():
            for call in unlike:
                replay(plan, tapes, call, plan.instance(step=plan.first_step(call)))

    turns.run(replay_all)


def read_tapes(
    plan: Plan,
    recorders: Sequence[Recorder],
    first: Observation,
    pinned: Callable[[int], Observation],
    turns: Turns,
) -> list[Tape]:
    """`first` is what the first call gave.

    `pinned` makes it again with another seed, which reaches only the draws that cannot be seen.
    """

    def read(reading: Reading) -> list[Tape]:
        return turns.run(
            lambda: [r.tape(live=plan.live_dropout, reading=reading) for r in recorders]
        )

    def mismatch(tapes: list[Tape]) -> float:
        turns.begin("replay")
        return _gap(first, replay(plan, tapes, 0, plan.instance())[0])

    if not plan.random_operators:
        return [Tape() for _ in recorders]
    try:
        tapes = read("keeps high")
    except MissingMaskError:
        # A backend may draw where no operator shows it. If not, it has left a dropout out.
        if _gap(pinned(500), pinned(600)):
            raise
        return read("draws nothing")
    if not any(tape.ambiguous for tape in tapes):
        return tapes
    both = tapes, read("keeps low")
    return turns.run(lambda: min(both, key=mismatch))


def _gap(one: Observation, other: Observation) -> float:
    pairs = ((a.value, other[k].value) for k, a in one.items() if a.kind == "output" and k in other)
    differences = (a.double() - b.cpu().double() for a, b in pairs if a.shape == b.shape)
    return sum(float(difference.nan_to_num().abs().sum()) for difference in differences)
