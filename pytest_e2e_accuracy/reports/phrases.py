"""What there is to say of a result, in the words that every format shares."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from pytest_e2e_accuracy.case import KNOWN_DTYPES, MODES, Case
from pytest_e2e_accuracy.reports import escape, places
from pytest_e2e_accuracy.reports.document import grouped
from pytest_e2e_accuracy.reports.rates import failure_rate, seed_pattern
from pytest_e2e_accuracy.reports.wording import count as count
from pytest_e2e_accuracy.reports.wording import figure as figure
from pytest_e2e_accuracy.reports.wording import multiple as multiple
from pytest_e2e_accuracy.reports.wording import some as some
from pytest_e2e_accuracy.result import (
    Attempt,
    Finding,
    Outcome,
    Place,
    Result,
    RunResults,
    Status,
    Triage,
    Verdict,
)
from pytest_e2e_accuracy.variants import NO_VARIANT, backend_of, parts, processes, rows

_CATEGORY = re.compile(rf"(.*)_({'|'.join(KNOWN_DTYPES)})_({'|'.join(MODES)})(?:_(.+))?")
_OPTIMIZER_KINDS = {"update", "optimizer_state"}
ALL_CHECKS, END_TO_END_ONLY = "all", "end-to-end only"


def by_category(case_ids: Iterable[str]) -> list[str]:
    """A line for each category, with its models."""
    groups = grouped(sorted(map(split_id, case_ids)), lambda parts: parts[0])
    return [f"{name}: {some([model for _, model in ids], 20)}" for name, ids in groups.items()]


def split_id(case_id: str) -> tuple[str, str]:
    category, _, model = case_id.partition("::")
    return category, model


def case_of(case_id: str) -> Case:
    """As much of a case as its id tells, which is all that is known of a lost one."""
    category, model = split_id(case_id)
    if found := _CATEGORY.fullmatch(category):
        suite, dtype, mode, variant = found.groups("")
        return Case(suite, model, dtype, mode, variant)
    return Case(category, model, "unknown", "unknown")


def variant_name(case: Case) -> str:
    return case.variant or NO_VARIANT


def model_in_variant(case: Case) -> str:
    return f"{case.model} ({case.variant})" if case.variant else case.model


def run_names(case: Case) -> tuple[str, str]:
    """What to call the run that is judged, and the run that it is held against."""
    if "eager_device" in parts(case.variant):
        return f"{case.device.partition(':')[0]} eager", "cpu eager"
    return "compiled", "eager"


def size_of(result: Result) -> str:
    return result.decisive.size or result.case.size


def checks(case: Case) -> str:
    """Those that were asked for."""
    return END_TO_END_ONLY if case.end_to_end_only else ALL_CHECKS


def settings_of(result: Result) -> dict[str, str]:
    """`checks` is there only if some are off: `all` would promise what a backend may lack."""
    case = result.case
    return {
        "size": size_of(result),
        "tolerance": f"{case.tolerance:g}",
        "device": case.device,
        "backend": backend_of(case),
        # Repeats count up from the run's seed, and the case holds the one that failed.
        "seed": str(result.attempts[0].seed if result.repeated else case.seed),
        **({"checks": checks(case)} if case.end_to_end_only else {}),
    }


def settings_line(results: Iterable[Result]) -> str:
    """The values of each setting that bears on a verdict."""
    rows = [settings_of(result) for result in results if result.status is not Status.SKIPPED]
    names = max(rows, key=len, default={})
    values = {name: sorted({row.get(name, ALL_CHECKS) for row in rows}) for name in names}
    return ", ".join(f"{name} {' and '.join(found)}" for name, found in values.items())


def rank_count(case: Case) -> str:
    """Empty where the variant runs in one process."""
    return str(processes(case)) if any(row.has_ranks for row in rows(case.variant)) else ""


def tally(run: RunResults) -> str:
    outcomes = Counter(result.outcome for result in run.results)
    parts = [
        count(outcomes[outcome], "expected failure")
        if outcome is Outcome.EXPECTED_FAILURE
        else f"{outcomes[outcome]} {outcome.replace('_', ' ')}"
        for outcome in Outcome
        if outcomes[outcome]
    ]
    lost = len(run.lost)
    parts += [f"{lost} lost"] if lost else []
    parts += [count(len(run.lost_shards), "lost shard")] if run.lost_shards else []
    return f"{count(len(run.results) + lost, 'case')}: {', '.join(parts) or 'nothing ran'}"


def title(case: Case) -> str:
    words = " ".join(filter(None, (case.model, case.dtype, case.mode, case.variant)))
    return words if case.device == "auto" else f"{words} on {case.device}"


def worst(finding: Finding) -> str:
    how_bad = multiple(finding.ratio) if finding.ratio > 1 else ""
    detail = how_bad or escape.shorten(finding.note, 100)
    return f"{finding.key} ({detail})" if detail else finding.key


def key_remark(finding: Finding) -> str:
    cleared = finding.second_look and finding.verdict is Verdict.PASS
    parts = (
        f"worst {finding.scope}" if finding.scope != "tensor" else "",
        _call_name(finding.call) if finding.call > 1 and finding.verdict is Verdict.FAIL else "",
        "cleared on a second look" if cleared else "",
        finding.note,
    )
    return "; ".join(filter(None, parts))


def cause(attempt: Attempt) -> str:
    """Why an attempt did not pass, in one line."""
    where = places.in_brief(attempt.places)
    if failures := attempt.failures:
        keys = count(len(attempt.findings), "key")
        return f"{len(failures)} of {keys}, worst {worst(failures[0])}" + f"; {where}" * bool(where)
    return where or escape.shorten(next(iter(escape.lines(attempt.message)), ""), 300)


def verdict(attempt: Attempt) -> str:
    return ", ".join(filter(None, (attempt.status, cause(attempt))))


def fault(case: Case, attempt: Attempt) -> str:
    """Where the fault lies, as far as the attempt shows."""
    if attempt.is_our_error:
        return "Please report it, with this traceback, to the makers of pytest-e2e-accuracy."
    if attempt.places:  # They tell the direction better than the keys do.
        return "" if attempt.failures else "No key fails: the end-to-end check alone misses this."
    if attempt.status is Status.FAIL_ACCURACY:
        outputs, gradients = (
            {finding.verdict for finding in attempt.findings if finding.kind == kind}
            for kind in ("output", "gradient")
        )
        wrong = {finding.kind for finding in attempt.failures}
        if outputs == {Verdict.PASS} and wrong == {"gradient"}:
            return "The outputs agree, so the fault is in the backward pass."
        if Verdict.PASS in gradients and wrong and wrong <= _OPTIMIZER_KINDS:
            return "No gradient is wrong, so the fault is in the optimizer's step."
        if Verdict.FAIL in outputs:
            return "An output is wrong, so the fault is in the forward pass."
    elif attempt.phase and attempt.status is not Status.PASS:
        names = dict(zip(("compiled", "eager"), run_names(case), strict=True))
        return f"It stopped in the {names.get(attempt.phase, attempt.phase)} phase."
    return ""


def quotations(attempt: Attempt) -> list[tuple[str, str]]:
    """Label and text of what the model, the compiler or the process said."""
    died = attempt.status in (Status.CRASH, Status.TIMEOUT, Status.OOM)
    texts = {
        "Message": attempt.message if attempt.message.strip() != cause(attempt) else "",
        "Traceback": attempt.traceback,
        "Last output": attempt.output_tail if died else "",
    }
    return [(label, "\n".join(escape.lines(text))) for label, text in texts.items() if text.strip()]


def failed_attempts(result: Result) -> list[tuple[int, Attempt]]:
    """With their numbers, from 1."""
    numbered = enumerate(result.attempts, 1)
    return [(n, a) for n, a in numbered if a.status not in (Status.PASS, Status.SKIPPED)]


def failed_attempt_keys(result: Result) -> list[str]:
    keys = (key for _, attempt in failed_attempts(result) for key in attempt.failing_keys)
    return list(dict.fromkeys(keys))


def failed_attempt_places(result: Result) -> list[Place]:
    return list(dict.fromkeys(p for _, attempt in failed_attempts(result) for p in attempt.places))


def second_look_keys(attempt: Attempt) -> list[str]:
    return [f.key for f in attempt.findings if f.second_look and f.verdict is Verdict.PASS]


def later_calls_only(attempt: Attempt) -> str:
    """Empty unless every failing key was right on the first call."""
    calls = {finding.call for finding in attempt.failures}
    if min(calls, default=1) == 1:
        return ""
    return "on the second call only" if calls == {2} else f"from call {min(calls)} on"


def _call_name(call: int) -> str:
    return "second call" if call == 2 else f"call {call}"


def _later_call_remark(case: Case, attempt: Attempt) -> str:
    call = min(finding.call for finding in attempt.failures)
    if call == 2:
        seen = "The first call was right and the second, on fresh inputs and weights, was not"
    else:
        seen = f"The first {call - 1} calls were right and call {call} was not"
    if "edges" in parts(case.variant) and call > 3:
        return f"{seen}: each key says what was unusual about its inputs."
    if "dynamic" in parts(case.variant) and call > 3:
        suspect = "a size that was compiled in as a constant, "
    elif call == 3 and all(finding.kind == "gradient" for finding in attempt.failures):
        suspect = "gradients that do not accumulate, "
    else:
        suspect = ""
    return f"{seen}: look for {suspect}state left from an earlier call, or a race."


def extra_graph_breaks(result: Result) -> str:
    breaks, recorded = result.decisive.compilation.get("graph_breaks"), result.expected_graph_breaks
    if breaks is None or recorded is None or breaks <= recorded:
        return ""
    return f"{count(breaks, 'graph break')}, and the baseline records {recorded}"


def attempt_remarks(case: Case, attempt: Attempt) -> list[str]:
    remarks = list(attempt.notes)
    if later_calls_only(attempt):
        remarks.append(_later_call_remark(case, attempt))
    if keys := attempt.unchecked_keys:
        remarks.append(f"{count(len(keys), 'key')} unchecked: {some(keys)}")
    if keys := second_look_keys(attempt):
        remarks.append(f"{count(len(keys), 'key')} cleared on a second look: {some(keys)}")
    return remarks


def result_remarks(result: Result) -> list[str]:
    """What the decisive attempt alone does not tell."""
    remarks = []
    if result.repeated:
        remarks.append(f"Failed {failure_rate(result.attempts)}: {seed_pattern(result.attempts)}")
    if result.outcome is Outcome.FLAKY and not result.repeated:
        remarks.append(f"Flaky: passed on attempt {len(result.attempts)}")
    if result.outcome is Outcome.NEWLY_PASSING:
        remarks.append("Newly passing: it was expected to fail")
    if result.reason:
        remarks.append(f"Rule or baseline: {result.reason}")
    if breaks := extra_graph_breaks(result):
        remarks.append(breaks)
    return remarks


def triage_facts(triage: Triage) -> list[tuple[str, str]]:
    """Label and value of each finding. The main questions are answered even by "not found"."""
    repeats = triage.repeats
    if repeats and triage.runs:
        repeats += f" ({triage.failed_runs} of {count(triage.runs, 'run')} failed)"
    stage = triage.stage and ", ".join(filter(None, (triage.stage, triage.direction)))
    module = triage.module
    if module is not None:
        where = ", ".join(filter(None, (triage.module_class, triage.module_source)))
        module = (module or "the model itself") + (f" ({where})" if where else "")
    kernel = triage.kernel
    if kernel and triage.kernel_operators:
        kernel += f" ({', '.join(triage.kernel_operators)})"
    facts = [
        ("cause", triage.cause),
        ("repeats", repeats or "not found"),
        ("stage", stage or "not found"),
        ("setting", triage.setting),
        ("workaround", triage.workaround),
        ("module", module or "not found"),
        ("kernel", kernel or "not found"),
        ("operators", None if kernel else ", ".join(triage.kernel_operators)),
        ("kernel source", triage.kernel_source),
        ("graph", triage.graph),
        ("repro", triage.repro or "not found"),
        ("kernel repro", triage.kernel_repro),
        ("bug report", triage.bug_report),
        *(("note", note) for note in triage.notes),
    ]
    return [(label, value) for label, value in facts if value]
