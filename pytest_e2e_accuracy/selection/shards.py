"""Splitting the cases over machines that do not talk to each other."""

from __future__ import annotations

import heapq
import re
from collections.abc import Sequence

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.durations import Durations

# Even a case that fails at once costs a process, and such cases must not pile up in one shard.
_LEAST_SECONDS = 1.0


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"a shard is NUMBER/COUNT, counted from 1, such as 2/4; not {text!r}")
    return int(match[1]), int(match[2])


def take_shard(cases: Sequence[Case], shard: tuple[int, int], durations: Durations) -> list[Case]:
    """This shard's cases, in the order given. The split does not depend on that order."""
    number, count = shard
    seconds = {case.id: max(durations.estimate(case), _LEAST_SECONDS) for case in cases}
    loads = [(0.0, index) for index in range(1, count + 1)]
    taken = set()
    for case_id in sorted(seconds, key=lambda case_id: (-seconds[case_id], case_id)):
        load, lightest = loads[0]
        heapq.heapreplace(loads, (load + seconds[case_id], lightest))
        if lightest == number:
            taken.add(case_id)
    return [case for case in cases if case.id in taken]
