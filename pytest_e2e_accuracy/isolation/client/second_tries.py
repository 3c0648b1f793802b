"""Reads how a check's process ended: as which Attempt, and whether the failure is its own."""

from __future__ import annotations

import re
import signal
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import takewhile

from pytest_e2e_accuracy.attribution import LOST_CARD, OUR_ERROR
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.device_kinds import KINDS
from pytest_e2e_accuracy.isolation.child.output import is_stack_dump
from pytest_e2e_accuracy.isolation.job import Circumstances, Ending
from pytest_e2e_accuracy.isolation.scheduling.ticket import Alone
from pytest_e2e_accuracy.result import Attempt, Status

_STOPPED_SHORT = (
    Status.FAIL_TO_RUN,
    Status.EAGER_FAIL_TO_RUN,
    Status.MODEL_FAIL_TO_LOAD,
    Status.CRASH,
    Status.TIMEOUT,
)
# A process that died with its card has only its last output to tell.
_LOST_TEXTS = [text for kind in KINDS.values() for text in kind.lost]
_DEVICE_LOST = re.compile("|".join(map(re.escape, _LOST_TEXTS)), re.I)
_NO_SPACE = re.compile(r"No space left on device|Disk quota exceeded")
_FULL_DISK = "the disk is full: free some space under TMPDIR"
_DAMAGED_FILE = re.compile(r"file too short|invalid ELF header|cannot read file data")


@dataclass(frozen=True)
class Retry:
    reason: str
    alone: Alone = ""
    fresh_cache: bool = False
    unparked: bool = False
    sizes_too_large: int = 0


def attempt_of(case: Case, ending: Ending, around: Circumstances) -> Attempt:
    attempt = Attempt.from_json(ending.value) if ending.returned else _lost(case, ending, around)
    # Otherwise it would read as the compiler's or the model's fault.
    if stopped_short(attempt) and _NO_SPACE.search(attempt.message + attempt.traceback):
        attempt = replace(attempt, status=Status.CRASH, message=f"{_FULL_DISK}\n{attempt.message}")
    return replace(
        attempt,
        seconds=ending.seconds,
        timings={**attempt.timings, "waiting": ending.waiting},
        peak_memory={**attempt.peak_memory, "host": ending.peak_memory},
        output_tail=ending.output_tail if has_failed(attempt) else "",
    )


def has_failed(attempt: Attempt) -> bool:
    return attempt.status not in (Status.PASS, Status.SKIPPED)


def met_a_full_disk(attempt: Attempt) -> bool:
    """Then it says nothing about its case."""
    return attempt.message.startswith(_FULL_DISK)


def stopped_short(attempt: Attempt) -> bool:
    """Whether it failed as a case does when its card dies."""
    return attempt.status in _STOPPED_SHORT or (
        attempt.status is Status.INCONCLUSIVE and bool(attempt.traceback)
    )


def next_try(
    last: Retry,
    attempt: Attempt,
    around: Circumstances,
    remedies: Collection[str] = (),
    *,
    card_was_lost: bool = False,
) -> Retry | None:
    """How to run it again, if we or others may be to blame. A remedy is tried once, and kept."""
    if not last.alone and (retry := _retry_alone(attempt, around, card_was_lost)):
        return replace(last, reason=retry.reason, alone=retry.alone)
    if attempt.status is Status.OOM and "smaller" in remedies:
        sizes = last.sizes_too_large + 1
        return replace(last, reason=f"at size {attempt.size}", alone="", sizes_too_large=sizes)
    broke = attempt.status in (Status.FAIL_TO_RUN, Status.CRASH) and attempt.phase == "compiled"
    suspect = around.cache_suspect or _DAMAGED_FILE.search(attempt.message)
    if broke and "unparked" in remedies:
        reason = "with its weights off the card while it compiled"
        return replace(
            last, reason=reason, unparked=True, fresh_cache=last.fresh_cache or bool(suspect)
        )
    if broke and suspect and not last.fresh_cache:
        return replace(last, reason="with a kernel cache that may be damaged", fresh_cache=True)
    return None


def _retry_alone(attempt: Attempt, around: Circumstances, card_was_lost: bool) -> Retry | None:
    if attempt.status is Status.OOM and not attempt.phase:  # It can never fit.
        return None
    if around.supervisor_lost:
        return Retry("when its supervisor was killed", alone="machine")
    out_of_memory = attempt.status is Status.OOM
    on_host = around.kernel_killed_for_memory or around.card is None
    if around.shared_machine and on_host and out_of_memory:
        return Retry("beside other cases", alone="machine")
    if around.shared_card and out_of_memory:
        return Retry("beside other cases", alone="card")
    if around.shared_machine and around.kernel_killed_for_memory and stopped_short(attempt):
        return Retry("while the host was out of memory", alone="machine")
    is_told = attempt.message.startswith(LOST_CARD)
    if card_was_lost or is_told or (around.shared_card and _DEVICE_LOST.search(attempt.message)):
        return Retry("when its card was lost", alone="card")
    # On a CPU all that a hang can do to its neighbours is to hold them up.
    exposed = attempt.status is Status.TIMEOUT if around.card is None else stopped_short(attempt)
    if around.neighbour_hung and exposed:
        return Retry("beside a case that hung", alone="card")
    return None


def note_on(first: Attempt, retry: Retry) -> str:
    how = " and ".join(["alone"] * bool(retry.alone) + ["with an empty cache"] * retry.fresh_cache)
    keys = f" ({', '.join(first.failing_keys)})" if first.failing_keys else ""
    again = f"Run again {how}".strip()
    return f"{again}: the first try ended in {first.status}{keys} {retry.reason}."


def _lost(case: Case, ending: Ending, around: Circumstances) -> Attempt:
    status, cause, phase = Status.CRASH, ending.cause, ending.phase
    if ending.timed_out:
        status = Status.TIMEOUT
    elif ending.signal == signal.SIGKILL and around.kernel_killed_for_memory:
        status, cause = Status.OOM, "killed by the kernel for lack of host memory"
        phase = phase or "build"
    elif ending.error and phase:  # The check catches all that the model and the compiler raise.
        cause = f"{OUR_ERROR}: {cause}"
    if phase:
        cause += f" in the {phase} phase"
    lines = takewhile(lambda line: not is_stack_dump(line), ending.output_tail.splitlines())
    if not ending.error and (printed := [line for line in lines if line.strip()]):
        cause += f"\nLast output: {printed[-1].strip()}"
    size = ending.size or ("" if case.size == "auto" else case.size)
    return Attempt(status, cause, phase=phase, seed=case.seed, size=size)
