"""Runs side by side. Every difference is listed, and no cause is guessed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports import environments, phrases
from pytest_e2e_accuracy.reports.changes import SHARP_GROWTH, Changes, Growth, changes, symptoms
from pytest_e2e_accuracy.reports.coverage import compared_any, with_losses
from pytest_e2e_accuracy.reports.document import Section, grouped, table
from pytest_e2e_accuracy.reports.overview import lost_sections
from pytest_e2e_accuracy.result import Outcome, Result, RunResults, Status

_NOT_RUN = "not run"
_Labelled = tuple[str, RunResults]


@dataclass(frozen=True)
class Comparison:
    sections: list[Section]
    regressions: list[Result]
    incomplete: bool
    """A later run has a lost case or shard, or checked nothing."""


def compare(
    runs: Sequence[tuple[str, RunResults]],
    *,
    every_case: bool = False,
    against_first: bool = False,
    first_is_baseline: bool = False,
) -> Comparison:
    """`runs` each come with a label. Each is held against the one before it, or the first."""
    first, *given = runs
    steps: list[tuple[_Labelled, _Labelled]] = []
    for label, run in given:
        before = steps[-1][1] if steps and not against_first else first
        steps.append((before, (label, with_losses(run, before[1]))))
    later = [after for _, after in steps]
    headline = [f"{label}: {_described(run)}" for label, run in (first, *later)]
    if first_is_baseline:  # It records no settings.
        headline[0] = f"{first[0]}: a baseline for {phrases.tally(first[1])}"
    sections, regressions = [], []
    for (old_label, old), (label, new) in steps:
        pairs = _pairs(old, new)
        if not pairs and not (new.lost or new.lost_shards or _only_skipped(new)):
            raise InputError(f"{old_label} and {label} have no case in common")
        found = changes(old, new)
        regressions += found.regressions
        headline += [f"Warning: {text}" for text in _warnings(pairs, old_label, label)]
        where = f" from {old_label} to {label}" if len(later) > 1 else ""
        sections += lost_sections(new, f"Lost in {label}" if where else "Lost")
        sections += _regression_sections(found.regressions, where)
        sections += _environment_sections((old_label, old), (label, new), found, where)
        sections += _change_sections(found, where)
    lost = any(run.lost or run.lost_shards for _, run in later)
    idle = [label for label, run in later if not compared_any(run)]
    headline += [f"No case of {label} got as far as a comparison." for label in idle]
    title = phrases.count(len(regressions), "regression")
    title += ", and lost cases" if lost else ", and nothing was checked" if idle else ""
    sections = [Section(title, headline), *sections, *_statuses([first, *later], every_case)]
    return Comparison(sections, regressions, lost or bool(idle))


def _only_skipped(run: RunResults) -> bool:
    return {result.status for result in run.results} == {Status.SKIPPED}


def _described(run: RunResults) -> str:
    return "; ".join(filter(None, (phrases.tally(run), phrases.settings_line(run.results))))


def _pairs(old: RunResults, new: RunResults) -> list[tuple[Result, Result]]:
    before = {result.case.id: result for result in old.results}
    return [(before[result.case.id], result) for result in new.results if result.case.id in before]


def _warnings(pairs: list[tuple[Result, Result]], old_label: str, new_label: str) -> list[str]:
    differing: dict[str, list[tuple[Result, Result]]] = defaultdict(list)
    for old, new in pairs:
        if Status.SKIPPED not in (old.status, new.status):
            for name, value in _comparable(old).items():
                if _comparable(new)[name] != value:
                    differing[name].append((old, new))
    warnings = []
    for name, cases in differing.items():
        before, after = (
            " and ".join(sorted({_comparable(result)[name] or "(default)" for result in side}))
            for side in zip(*cases, strict=True)
        )
        warnings.append(
            f"{name} differs in {phrases.count(len(cases), 'case')}: "
            f"{before} in {old_label}, {after} in {new_label}"
        )
    return warnings


def _comparable(result: Result) -> dict[str, str]:
    case = result.case
    return phrases.settings_of(result) | {
        "device": case.device.partition(":")[0],
        "checks": phrases.checks(case),
        "attention": case.attention,
        "options": " ".join(sorted(case.options)),
        "batch size": str(case.batch_size or ""),
        "ranks": phrases.rank_count(case),
        "weights": "pretrained" if case.pretrained else "",
    }


def _regression_sections(regressions: list[Result], where: str) -> list[Section]:
    """Keys that fail in just the same cases share a row, so that one model's gradients are one."""
    cases_of_key: dict[str, list[int]] = defaultdict(list)
    for index, result in enumerate(regressions):
        for key in symptoms(result) or [f"no key: {result.status}"]:
            cases_of_key[key].append(index)
    groups = grouped(cases_of_key, lambda key: tuple(cases_of_key[key]))
    by_key = [
        (
            phrases.some(keys, 2),
            str(len(indices)),
            phrases.some(
                sorted({phrases.model_in_variant(regressions[n].case) for n in indices}), 20
            ),
        )
        for indices, keys in sorted(groups.items(), key=lambda group: -len(group[0]))
    ]
    by_case = [(r.case.category, r.case.model, phrases.verdict(r.decisive)) for r in regressions]
    return [
        *table(f"Regressions{where} by failing key", ("key", "cases", "models"), by_key),
        *table(f"Regressions{where}", ("category", "model", "now"), by_case),
    ]


def _environment_sections(
    old: tuple[str, RunResults], new: tuple[str, RunResults], found: Changes, where: str
) -> list[Section]:
    """Case by case, because a merged run can have several environments."""
    title = f"Environment differences{where}"
    if unknown := [label for label, run in (old, new) if not run.environment]:
        return [Section(title, [f"Not known: no environment in {' or '.join(unknown)}."])]
    ids_of_rows: dict[tuple[tuple[str, ...], ...], set[str]] = defaultdict(set)
    for before, old_ids in environments.machines(old[1]):
        for after, new_ids in environments.machines(new[1]):
            if shared := set(old_ids) & set(new_ids):
                ids_of_rows[tuple(environments.differences([before, after]))] |= shared
    regressed = {result.case.id for result in found.regressions}
    sections = []
    for rows, ids in ids_of_rows.items():
        lines = [] if rows else ["None."]
        if len(ids_of_rows) > 1:
            cases = phrases.count(len(ids), "case")
            lines.append(f"For {cases}, of which {len(ids & regressed)} regressed:")
            lines += phrases.by_category(ids)
        sections.append(Section(title, lines, ("name", old[0], new[0]), rows))
    return sections


def _change_sections(found: Changes, where: str) -> list[Section]:
    header = ("category", "model", "before", "now")
    fixes, others = (
        [(new.case.category, new.case.model, _told(old), _told(new)) for old, new in pairs]
        for pairs in (found.fixes, found.others)
    )
    dropped = phrases.by_category(found.dropped)
    return [
        *table(f"Fixes{where}", header, fixes),
        *table(f"Other changes{where}", header, others),
        *table(
            f"Still passing{where}, with an error {SHARP_GROWTH:g} times larger or more",
            ("case", "key", "before", "now", "allowed", "growth"),
            [_growth_row(growth) for growth in found.growth],
        ),
        *([Section(f"No longer run{where}", dropped)] if dropped else []),
    ]


def _told(result: Result) -> str:
    return ", ".join(filter(None, (_status(result), phrases.cause(result.decisive))))


def _growth_row(growth: list[Growth]) -> tuple[str, ...]:
    first = growth[0]
    return (
        first.case_id,
        phrases.some([other.new.key for other in growth], 1),
        *map(phrases.figure, (first.old.error, first.new.error, first.new.allowed)),
        phrases.multiple(first.factor) or "from zero",
    )


def _status(result: Result) -> str:
    remark = {Outcome.FLAKY: " (flaky)", Outcome.EXPECTED_FAILURE: " (expected)"}
    return result.status + remark.get(result.outcome, "")


def _statuses(runs: Sequence[tuple[str, RunResults]], every_case: bool) -> list[Section]:
    columns = [
        dict.fromkeys(run.lost, "lost") | {r.case.id: _status(r) for r in run.results}
        for _, run in runs
    ]
    rows = [
        (*phrases.split_id(case_id), *(column.get(case_id, _NOT_RUN) for column in columns))
        for case_id in sorted({case_id for column in columns for case_id in column})
    ]
    quiet = grouped(rows, lambda row: "" if every_case else _uneventful(set(row[2:])))
    shown = quiet.pop("", [])
    lines = [
        f"{phrases.count(len(own), 'case')} {how} (--all lists them)." for how, own in quiet.items()
    ]
    header = ("category", "model", *(label for label, _ in runs))
    return [Section("Status in each run", lines, header, shown)]


def _uneventful(statuses: set[str]) -> str:
    if statuses == {Status.PASS}:
        return "passed in every run"
    return "skipped wherever selected" if statuses <= {Status.SKIPPED, _NOT_RUN} else ""
