"""What a run did not check, though it has no failure to show for it."""

from __future__ import annotations

from dataclasses import replace

from pytest_e2e_accuracy.reports.merge import merge
from pytest_e2e_accuracy.result import RunResults, Status

_COMPARED = (Status.PASS, Status.FAIL_ACCURACY)


def compared_any(run: RunResults) -> bool:
    """Whether a case got as far as a comparison."""
    return any(result.status in _COMPARED for result in run.results)


def with_losses(new: RunResults, old: RunResults) -> RunResults:
    """`new`, in which what it lacks to stand in for `old` is lost."""
    if new.shard and new.shard != old.shard:
        whole = merge({"": new})
        return replace(new, selected=whole.selected, lost_shards=whole.lost_shards)
    if new.selected:
        return new
    # A CSV does not say what was selected, and has no row for a lost case.
    categories = {result.case.category for result in new.results}
    ran = (result.case for result in old.results if result.status is not Status.SKIPPED)
    return replace(new, selected=tuple(case.id for case in ran if case.category in categories))
