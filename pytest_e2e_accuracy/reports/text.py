"""What the terminal shows: a failure, the progress of a run, and its closing summary."""

from __future__ import annotations

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.reports import escape, phrases, places, sharpness
from pytest_e2e_accuracy.reports.document import as_text, columns
from pytest_e2e_accuracy.reports.overview import overview
from pytest_e2e_accuracy.result import Attempt, Finding, Result, RunResults, Status, Triage, Verdict
from pytest_e2e_accuracy.variants import backend_of

_TABLE_ROWS = 40
_QUOTED_LINES = 60
_CAN_BE_TRIAGED = (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN, Status.EAGER_FAIL_TO_RUN, Status.CRASH)


def describe(result: Result) -> str:
    """A case's result in full. The first line alone says what happened."""
    attempt = result.decisive
    evidence, closing = _blocks(result.case, attempt)
    closing += phrases.result_remarks(result)
    if attempt.artifacts:
        closing.append(f"Evidence:   {attempt.artifacts}")
    closing.append(f"Reproduce:  {result.case.reproduce_command()}")
    nothing_to_follow = attempt.places and not attempt.failures
    if attempt.status in _CAN_BE_TRIAGED and not (
        result.triage or attempt.is_our_error or result.case.is_from_fixture or nothing_to_follow
    ):
        closing.append("Narrow down: add --e2e-triage")
    blocks = [*evidence, _other_attempts(result), _triage(result.triage), closing]
    return _page(result.case, attempt, blocks)


def describe_attempt(case: Case, attempt: Attempt) -> str:
    evidence, closing = _blocks(case, attempt)
    return _page(case, attempt, [*evidence, closing])


def summary(run: RunResults) -> list[str]:
    return as_text(overview(run))


def _page(case: Case, attempt: Attempt, blocks: list[list[str]]) -> str:
    lines = [f"{phrases.title(case)}: {phrases.verdict(attempt)}"]
    for block in filter(None, blocks):
        lines += ["", *(f"  {line}" for line in block)]
    return "\n".join(map(escape.log_line, lines))


def _blocks(case: Case, attempt: Attempt) -> tuple[list[list[str]], list[str]]:
    """The evidence, and the sentences that explain it."""
    evidence = [_places(attempt), _table(case, attempt.failures)]
    if attempt.status is Status.INCONCLUSIVE:
        unchecked = [f for f in attempt.findings if f.verdict is Verdict.UNCHECKED]
        evidence.append(_table(case, unchecked))
    evidence += [_quote(label, text) for label, text in phrases.quotations(attempt)]

    units = "Errors are relative to float64." if attempt.failures or attempt.places else ""
    explanation = f"{units} {phrases.fault(case, attempt)}".strip()
    closing = [explanation] if explanation else []
    closing += sharpness.of_attempt(attempt)
    closing += phrases.attempt_remarks(case, attempt)
    closing.append(_set_up(case, attempt))
    return evidence, closing


def _places(attempt: Attempt) -> list[str]:
    lines = places.lines(attempt.places)
    return ["Wrong in:", *(f"  {line}" for line in lines)] if lines else []


def _table(case: Case, findings: list[Finding]) -> list[str]:
    if not findings:
        return []
    rows = [("key", *phrases.run_names(case), "allowed", "", "")]
    for finding in findings[:_TABLE_ROWS]:
        errors = (finding.error, finding.eager_error, finding.allowed)
        compiled, eager, allowed = map(phrases.figure, errors)
        ratio = phrases.multiple(finding.ratio) if finding.verdict is Verdict.FAIL else ""
        rows.append((finding.key, compiled, eager, allowed, ratio, phrases.key_remark(finding)))
    lines = columns(rows)
    if rest := [finding.key for finding in findings[_TABLE_ROWS:]]:
        lines += [f"and {len(rest)} more:", *_wrapped(rest)]
    return lines


def _wrapped(keys: list[str]) -> list[str]:
    lines: list[str] = []
    for key in keys:
        if lines and len(lines[-1]) + len(key) < 110:
            lines[-1] += f", {key}"
        else:
            lines.append(f"  {key}")
    return lines


def _set_up(case: Case, attempt: Attempt) -> str:
    parts = [f"Size {attempt.size or case.size}", f"tolerance {case.tolerance:g}"]
    parts += [f"backend {backend_of(case)}", f"seed {attempt.seed}"]
    if case.end_to_end_only:
        parts.append(phrases.END_TO_END_ONLY)
    if ranks := phrases.rank_count(case):
        parts.append(f"{ranks} ranks")
    if attempt.dropout:
        parts.append(f"dropout {attempt.dropout}")
    if attempt.reference_device not in ("", case.device):
        parts.append(f"float64 on {attempt.reference_device}")
    return ", ".join(parts) + "."


def _quote(label: str, text: str) -> list[str]:
    lines = [escape.shorten(line, 1000) for line in escape.lines(text)]
    if len(lines) > _QUOTED_LINES:
        head, tail = _QUOTED_LINES // 4, _QUOTED_LINES * 3 // 4
        lines[head:-tail] = [f"[{len(lines) - _QUOTED_LINES} lines left out]"]
    return [f"{label}:", *(f"| {line}".rstrip() for line in lines)] if lines else []


def _other_attempts(result: Result) -> list[str]:
    """The failed attempts not shown yet, each with the keys that were not named before it."""
    lines = []
    named = set(result.failing_keys)
    for number, attempt in phrases.failed_attempts(result):
        if attempt is not result.decisive:
            lines.append(f"Attempt {number} (seed {attempt.seed}): {phrases.verdict(attempt)}")
            lines += _wrapped([key for key in attempt.failing_keys if key not in named])
            lines += [f"  Evidence: {attempt.artifacts}"] if attempt.artifacts else []
            named.update(attempt.failing_keys)
    return lines


def _triage(triage: Triage | None) -> list[str]:
    if triage is None:
        return []
    rows = [
        ("" if number else label, line)
        for label, value in phrases.triage_facts(triage)
        for number, line in enumerate(escape.lines(value))
    ]
    return ["Triage:", *(f"  {line}" for line in columns(rows))]
