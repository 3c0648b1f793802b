"""A whole run in brief: the terminal's closing summary, and the Markdown report."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pytest_e2e_accuracy.reports import environments, phrases
from pytest_e2e_accuracy.reports.document import Section, grouped, table
from pytest_e2e_accuracy.reports.rates import failure_rate, seed_pattern
from pytest_e2e_accuracy.result import Attempt, Outcome, Result, Run, Status


def overview(run: Run) -> list[Section]:
    results = sorted(run.results, key=lambda result: result.case.id)
    by_outcome = grouped(results, lambda result: result.outcome)
    flaky = [(r.case.id, _earlier_failures(r)) for r in by_outcome[Outcome.FLAKY]]
    passing = [(r.case.id, r.reason) for r in by_outcome[Outcome.NEWLY_PASSING]]
    breaks = [(r.case.id, text) for r in results if (text := phrases.extra_graph_breaks(r))]
    repeats = [
        (r.case.id, failure_rate(r.attempts), seed_pattern(r.attempts))
        for r in results
        if r.repeated and r.status is not Status.SKIPPED
    ]
    return [
        _headline(run),
        *lost_sections(run),
        *_failures(by_outcome[Outcome.FAILED]),
        *_causes(results),
        *table("Flaky", ("case", "failed attempts"), flaky),
        *table("Repeats", ("case", "failed", "pattern"), repeats),
        *table("Newly passing", ("case", "was expected to fail because"), passing),
        *table("More graph breaks than recorded", ("case", "detail"), breaks),
        *_keys("Unchecked keys", results, lambda attempt: attempt.unchecked_keys),
        *_keys("Keys cleared on a second look", results, phrases.second_look_keys),
        *_shared("Notes", "note", results, lambda r: "; ".join(r.decisive.notes)),
        *_shared(
            "Expected failures",
            "reason",
            by_outcome[Outcome.EXPECTED_FAILURE],
            lambda r: f"{r.status}: {r.reason}",
        ),
        *_shared(
            "Skipped",
            "reason",
            by_outcome[Outcome.SKIPPED],
            lambda r: r.reason or phrases.cause(r.decisive),
        ),
    ]


def full_report(run: Run) -> list[Section]:
    """The overview with what a reader elsewhere needs: the commands and the environment."""
    failed = (result for result in run.results if result.outcome is Outcome.FAILED)
    commands = sorted(result.case.reproduce_command() for result in failed)
    reproduce = [Section("Reproduce", commands=commands)] if commands else []
    return [*overview(run), *environments.sections(run), *reproduce]


def lost_sections(run: Run, title: str = "Lost") -> list[Section]:
    lines = [f"missing {shard}" for shard in run.lost_shards]
    lines += phrases.by_category(run.lost)
    return [Section(f"{title}: selected, and never finished", lines)] if lines else []


def _headline(run: Run) -> Section:
    lines = [phrases.settings_line(run.results) or "Nothing was checked."]
    if run.shard:
        lines.append(f"shard {run.shard[0]}/{run.shard[1]}")
    return Section(phrases.tally(run), lines)


def _failures(failed: Sequence[Result]) -> list[Section]:
    return [
        Section(
            f"Failed in {category}",
            header=("model", "size", "status", "detail"),
            rows=[(r.case.model, phrases.size_of(r), r.status, _detail(r)) for r in results],
        )
        for category, results in grouped(failed, lambda result: result.case.category).items()
    ]


def _detail(result: Result) -> str:
    second_call = phrases.only_on_second_call(result.decisive)
    return phrases.cause(result.decisive) + (", on the second call only" if second_call else "")


def _earlier_failures(result: Result) -> str:
    return "; ".join(
        f"attempt {number}: {attempt.status}, "
        + (phrases.some(attempt.failing_keys, 10) or phrases.cause(attempt))
        for number, attempt in phrases.failed_attempts(result)
    )


def _causes(results: Sequence[Result]) -> list[Section]:
    """One section for each cause that triage found, with the findings of its first case."""
    triaged = [result for result in results if result.triage]
    groups = grouped(triaged, lambda r: (r.triage and r.triage.cause) or f"{r.case.id} alone")
    sections = []
    for cause, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        assert group[0].triage
        facts = phrases.triage_facts(group[0].triage)
        lines = [f"case: {result.case.id}" for result in group]
        for label, value in facts:
            if label != "cause":
                lines += (
                    [f"{label}:", *value.splitlines()] if "\n" in value else [f"{label}: {value}"]
                )
        sections.append(Section(f"Triage: {cause} ({phrases.count(len(group), 'case')})", lines))
    return sections


def _shared(
    title: str, column: str, results: Sequence[Result], say: Callable[[Result], str]
) -> list[Section]:
    """A row for each thing said, which is often the same for all of a model's cases."""
    rows = [
        (str(len(group)), phrases.some(sorted({r.case.model for r in group}), 3), text)
        for text, group in grouped(results, say).items()
        if text
    ]
    return table(title, ("cases", "models", column), rows)


def _keys(
    title: str, results: Sequence[Result], keys_of: Callable[[Attempt], list[str]]
) -> list[Section]:
    """A row for each model, so that these do not push the failures off the screen."""
    concerned = (result for result in results if keys_of(result.decisive))
    rows = []
    for model, group in grouped(concerned, lambda result: result.case.model).items():
        keys = list(dict.fromkeys(key for result in group for key in keys_of(result.decisive)))
        rows.append((model, str(len(group)), phrases.some(keys, 2)))
    return table(title, ("model", "cases", "keys"), sorted(rows))
