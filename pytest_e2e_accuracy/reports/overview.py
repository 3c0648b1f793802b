"""A whole run in brief: the terminal's closing summary, and the Markdown report."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from pytest_e2e_accuracy.reports import environments, phrases, places, sharpness
from pytest_e2e_accuracy.reports.document import Section, grouped, table
from pytest_e2e_accuracy.reports.rates import failure_rate, seed_pattern
from pytest_e2e_accuracy.result import Attempt, Outcome, Result, RunResults, Status
from pytest_e2e_accuracy.variants import NO_VARIANT


def overview(run: RunResults) -> list[Section]:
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
        *opening(run),
        *sharpness.of_run(results),
        *_failures(by_outcome[Outcome.FAILED]),
        *_causes(results),
        *table("Flaky", ("case", "failed attempts"), flaky),
        *table("Repeats", ("case", "failed", "pattern"), repeats),
        *table("Newly passing", ("case", "was expected to fail because"), passing),
        *table("More graph breaks than recorded", ("case", "detail"), breaks),
        *_keys("Unchecked keys", results, lambda attempt: attempt.unchecked_keys),
        *_keys("Keys cleared on a second look", results, phrases.second_look_keys),
        *_notes(results),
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


def full_report(run: RunResults) -> list[Section]:
    """The overview with what a reader elsewhere needs: the commands and the environment."""
    failed = (result for result in run.results if result.outcome is Outcome.FAILED)
    commands = sorted(result.case.reproduce_command() for result in failed)
    reproduce = [Section("Reproduce", commands=commands)] if commands else []
    return [*overview(run), *environments.sections(run), *reproduce]


def lost_sections(run: RunResults, title: str = "Lost") -> list[Section]:
    lines = [f"missing {shard}" for shard in run.lost_shards]
    lines += phrases.by_category(run.lost)
    return [Section(f"{title}: selected, and never finished", lines)] if lines else []


def opening(run: RunResults) -> list[Section]:
    """The tally, what is lost, and each variant's own tally."""
    return [_headline(run), *lost_sections(run), *_variants(run)]


def _variants(run: RunResults) -> list[Section]:
    results = grouped(run.results, lambda result: result.case.variant)
    lost = grouped(run.lost, lambda case_id: phrases.case_of(case_id).variant)
    names = sorted({*results, *lost})
    rows = [
        (
            name or NO_VARIANT,
            phrases.tally(RunResults(tuple(results[name]), selected=tuple(lost[name]))),
        )
        for name in names
    ]
    return table("Variants", ("variant", "outcomes"), rows) if any(names) else []


def _headline(run: RunResults) -> Section:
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
    parts = (phrases.cause(result.decisive), phrases.later_calls_only(result.decisive))
    return ", ".join(filter(None, parts))


def _earlier_failures(result: Result) -> str:
    return "; ".join(
        f"attempt {number}: {attempt.status}, {_what_failed(attempt)}"
        for number, attempt in phrases.failed_attempts(result)
    )


def _what_failed(attempt: Attempt) -> str:
    parts = (phrases.some(attempt.failing_keys, 10), places.in_brief(attempt.places))
    return ", ".join(filter(None, parts)) or phrases.cause(attempt)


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
    groups = [(text, group) for text, group in grouped(results, say).items() if text]
    return _by_text(title, column, groups)


def _notes(results: Sequence[Result]) -> list[Section]:
    """Each case of a variant notes how it took effect, in one sentence with its own figures."""
    noted = ((note, result) for result in results for note in result.decisive.notes)
    groups = []
    for alike in grouped(noted, lambda pair: re.sub(r"[0-9.,\s]+", "", pair[0])).values():
        texts = list(dict.fromkeys(note for note, _ in alike))
        more = f" (and {len(texts) - 1} more like it)" if len(texts) > 1 else ""
        groups.append((texts[0] + more, list({r.case.id: r for _, r in alike}.values())))
    return _by_text("Notes", "note", groups)


def _by_text(title: str, column: str, groups: list[tuple[str, list[Result]]]) -> list[Section]:
    rows = [
        (
            str(len(group)),
            phrases.some(sorted({result.case.model for result in group}), 3),
            phrases.some(sorted({phrases.variant_name(result.case) for result in group}), 3),
            text,
        )
        for text, group in groups
    ]
    if any(result.case.variant for _, group in groups for result in group):
        return table(title, ("cases", "models", "variants", column), rows)
    return table(title, ("cases", "models", column), [(n, m, text) for n, m, _, text in rows])


def _keys(
    title: str, results: Sequence[Result], keys_of: Callable[[Attempt], list[str]]
) -> list[Section]:
    """A row for each model, so that these do not push the failures off the screen."""
    concerned = (result for result in results if keys_of(result.decisive))
    rows = []
    for model, group in grouped(concerned, lambda result: result.case.model).items():
        keys = list(dict.fromkeys(key for result in group for key in keys_of(result.decisive)))
        variants = sorted({phrases.variant_name(result.case) for result in group})
        cases = f"{len(group)}" + f" ({phrases.some(variants, 3)})" * (variants != [NO_VARIANT])
        rows.append((model, cases, phrases.some(keys, 2)))
    return table(title, ("model", "cases", "keys"), sorted(rows))
