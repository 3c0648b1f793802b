"""Joins the results of shards and categories into one run, and finds what is missing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports import phrases
from pytest_e2e_accuracy.reports.agreement import check_agreement
from pytest_e2e_accuracy.reports.document import grouped
from pytest_e2e_accuracy.result import Result, RunResults


def merge(runs: Mapping[str, RunResults]) -> RunResults:
    """`runs` are by the name of their file."""
    found: dict[str, tuple[str, Result]] = {}
    for name, run in runs.items():
        for result in run.results:
            other_name, other = found.setdefault(result.case.id, (name, result))
            if other is not result and other.to_json() != result.to_json():
                raise InputError(
                    f"{other_name} and {name} have different results for {result.case.id}. "
                    "A merge takes each case once; to set runs side by side, use compare"
                )
    check_agreement(runs)

    case_ids = sorted(found)
    ran_in = {id_: runs[found[id_][0]].environment_of(id_) for id_ in case_ids}
    main = ran_in[case_ids[0]] if case_ids else next(iter(runs.values())).environment
    selected = {id_ for run in runs.values() for id_ in (*run.selected, *run.all_shards)}
    return RunResults(
        tuple(found[id_][1] for id_ in case_ids),
        environment=main,
        selected=tuple(sorted(selected | found.keys())),
        started=min((run.started for run in runs.values() if run.started), default=""),
        lost_shards=tuple(_lost_shards(list(runs.values()), set(found))),
        case_environments={id_: other for id_, other in ran_in.items() if other != main},
    )


def _lost_shards(runs: Sequence[RunResults], finished: set[str]) -> list[str]:
    # An earlier merge's losses stand, unless their cases have come in since.
    lost = [
        shard
        for run in runs
        if not (run.lost and finished.issuperset(run.lost))
        for shard in run.lost_shards
    ]
    splits = grouped(
        (run for run in runs if run.shard),
        lambda run: (run.shard[1] if run.shard else 0, frozenset(run.all_shards)),
    )
    for (total, whole), shards in splits.items():
        if whole and whole <= finished:
            continue
        for family in [shards] if whole else _sharing_categories(shards):
            present = {run.shard[0] for run in family if run.shard}
            names = sorted({name for run in family for name in _categories(run)})
            lost += [
                f"shard {number}/{total} of {phrases.some(names, 3) or 'an empty selection'}"
                for number in range(1, total + 1)
                if number not in present
            ]
    return list(dict.fromkeys(lost))


def _sharing_categories(shards: Sequence[RunResults]) -> list[list[RunResults]]:
    """Shards that do not say what was split belong together if a category links them."""
    families: list[tuple[set[str], list[RunResults]]] = []
    for shard in shards:
        categories, members = _categories(shard), [shard]
        for family in [family for family in families if family[0] & categories]:
            families.remove(family)
            categories |= family[0]
            members += family[1]
        families.append((categories, members))
    empty = [shard for shard in shards if not _categories(shard)]
    return [members + empty for categories, members in families if categories] or [empty]


def _categories(run: RunResults) -> set[str]:
    named = {phrases.split_id(case_id)[0] for case_id in run.all_shards or run.selected}
    return named | {result.case.category for result in run.results}
