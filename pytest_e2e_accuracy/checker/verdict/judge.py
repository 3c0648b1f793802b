"""Judges every key of a compiled run, with a second look at the suspects only."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.instance import Observation, on_host
from pytest_e2e_accuracy.checker.model.tensors import unchanged
from pytest_e2e_accuracy.checker.model.traits import broken_promise
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns
from pytest_e2e_accuracy.checker.verdict import accumulation
from pytest_e2e_accuracy.checker.verdict.comparison import REFERENCE_NOT_FINITE, Suspect, compare
from pytest_e2e_accuracy.checker.verdict.criterion import (
    BOTH_NOT_FINITE,
    EAGER_AS_FAR_OFF,
    SWAMPED,
    Criterion,
)
from pytest_e2e_accuracy.result import NO_PROOF, Finding, Proof, Status, Verdict

SAMPLES = 16
SAMPLES_FOR_A_NEAR_MISS = 64
"""While no key is far out, all may be due to one ReLU that few samples tip."""
_NEAR_MISS = 2.5
_SAMPLES_FOR_UNCHECKED = 4
_SAMPLES_IN_EAGERS_ORDER = 4
"""Of adding. A key that these clear keeps its finer resolution."""
_SAMPLES_THAT_ERR_ALIKE = 6
_SOUND_AT_AN_EDGE = 0.1
_FEW = 10
_MOST_NOISY = 0.2
"""Of the keys, unless graphs and kernels are proved: the other keys are then blunt too."""
_SEVERITY = {Verdict.PASS: 0, Verdict.UNCHECKED: 1, Verdict.FAIL: 2}


@dataclass
class Judgement:
    findings: dict[str, Finding] = field(default_factory=dict)
    unstable: list[str] = field(default_factory=list)
    """Keys on which two eager runs differ."""
    computed: set[str] = field(default_factory=set)
    """All keys but the buffers that no run changes, which pass however little was checked."""
    main_output: str | None = None
    other_strides: list[str] = field(default_factory=list)
    has_eagers_bits: bool = False
    proof: Proof = NO_PROOF

    def add(self, finding: Finding) -> None:
        """Each key keeps the worse of its calls."""
        calls = [self.findings.get(finding.key, finding), finding]
        self.findings[finding.key] = max(calls, key=lambda f: (_SEVERITY[f.verdict], f.ratio))

    def keys(self, verdict: Verdict) -> list[str]:
        return [key for key, finding in self.findings.items() if finding.verdict is verdict]

    def status(self) -> tuple[Status, str]:
        if self.unstable:
            return Status.EAGER_TWO_RUNS_DIFFER, f"two eager runs differ on {some(self.unstable)}"
        if self.keys(Verdict.FAIL) or self.proof.places:
            return Status.FAIL_ACCURACY, ""
        unchecked = self.keys(Verdict.UNCHECKED)
        for cause in (REFERENCE_NOT_FINITE, BOTH_NOT_FINITE):
            if keys := [key for key in unchecked if self.findings[key].note == cause]:
                return Status.INCONCLUSIVE, f"{cause}: {some(keys)}"
        if not self.computed:
            return Status.INCONCLUSIVE, "the model returns and changes nothing that can be checked"
        noisy = [key for key in unchecked if self.findings[key].note in (SWAMPED, EAGER_AS_FAR_OFF)]
        if self.proof.is_whole:
            unchecked, noisy = [key for key in unchecked if key not in noisy], []
        count = len(self.computed)
        for keys, most in ((unchecked, count / 2), (noisy, max(count * _MOST_NOISY, _FEW))):
            if len(keys) > most:
                share = f"{len(keys)} of {count} keys could not be checked"
                return Status.INCONCLUSIVE, f"{share}; {keys[0]}: {self.findings[keys[0]].note}"
        if self.main_output in unchecked:
            note = self.findings[self.main_output].note
            return Status.INCONCLUSIVE, f"{self.main_output} could not be checked: {note}"
        return Status.PASS, ""


def judge(
    compiled: Sequence[Observation],
    reference_runs: Sequence[ReferenceRuns],
    criterion: Criterion,
    turns: Turns,
    proof: Proof = NO_PROOF,
) -> Judgement:
    judgement = Judgement(main_output=main_output(compiled[0]), proof=proof)
    for runs in reference_runs:
        turns.run(partial(_judge_call, compiled, runs, criterion, judgement, turns))
        if runs.call == 0:
            findings = judgement.findings.values()
            is_rounded = any(finding.error for finding in findings)
            judgement.has_eagers_bits = is_rounded and all(
                finding.error == finding.eager_error for finding in findings
            )
    return judgement


def main_output(observation: Observation) -> str | None:
    """The first that is more than a loss, a count or an index."""
    outputs = {key: seen.value for key, seen in observation.items() if seen.kind == "output"}

    def rank(key: str) -> tuple[bool, bool]:
        return not outputs[key].is_floating_point(), outputs[key].numel() <= 1

    return min(outputs, key=rank, default=None)


def _judge_call(
    compiled: Sequence[Observation],
    runs: ReferenceRuns,
    criterion: Criterion,
    judgement: Judgement,
    turns: Turns,
) -> None:
    """Adds no finding before its last run, so it can be repeated."""
    plan, edge, unstable = runs.plan, runs.plan.calls[runs.call].edge, list[str]()
    on_cpu = plan.reference_device != plan.device  # It may then take minutes.
    with plan.weights.on_card():
        if not on_cpu:
            turns.begin("reference")
        reference = runs.float64()
        turns.begin("eager" if on_cpu else "comparison")
        eager = runs.eager()
        if on_cpu:
            eager = on_host(eager)
            if _may_lose_aliases(compiled[runs.call], eager):
                _ = runs.sure_aliases  # While the card is still ours.
            plan.weights.unload()
            turns.leave()
        outcomes = _first_look(compiled, eager, reference, runs, criterion, judgement)
        del eager, reference
        if suspects := {key: o for key, o in outcomes.items() if not isinstance(o, Finding)}:
            turns.begin("second_look")
            unstable = _second_look(suspects, runs, judgement.proof.is_whole)
            judgement.unstable += [] if edge else unstable
    for outcome in outcomes.values():
        finding = outcome if isinstance(outcome, Finding) else outcome.finding()
        if edge:
            if unstable or not _fails_where_eager_is_sound(finding):
                continue
            finding = replace(finding, note="; ".join(filter(None, (edge, finding.note))))
        judgement.add(replace(finding, call=runs.call + 1))


def _may_lose_aliases(compiled: Observation, eager: Observation) -> bool:
    pairs = ((compiled[key].traits, seen.traits) for key, seen in eager.items() if key in compiled)
    return any(ours and theirs and theirs.aliases - ours.aliases for ours, theirs in pairs)


def _fails_where_eager_is_sound(finding: Finding) -> bool:
    """At a boundary eager may overflow or underflow too, and then promises nothing."""
    return finding.verdict is Verdict.FAIL and (finding.eager_error or 0) <= _SOUND_AT_AN_EDGE


def _first_look(
    all_calls: Sequence[Observation],
    eager: Observation,
    reference: Observation,
    runs: ReferenceRuns,
    criterion: Criterion,
    judgement: Judgement,
) -> dict[str, Finding | Suspect]:
    compiled = all_calls[runs.call]
    kinds = {key: seen.kind for run in (eager, reference, compiled) for key, seen in run.items()}
    earlier = _earlier_gradients(all_calls, runs)
    # Each device has its own list of what autocast keeps in float32.
    adapts_dtype = runs.plan.eager_on_cpu and runs.plan.precision.autocast
    failed_before = set(judgement.keys(Verdict.FAIL))
    outcomes: dict[str, Finding | Suspect] = {}
    for key, kind in kinds.items():
        if key in failed_before:
            continue
        values = ours, theirs, exact = [
            runs.value(run, key) for run in (compiled, eager, reference)
        ]
        initial = runs.initial(key) if key in runs.buffers else None
        if initial is not None and all(v is not None and unchanged(v, initial) for v in values):
            # Not measured, since a constant may well be infinite.
            outcomes[key] = Finding(key, kind, Verdict.PASS, 0.0, 0.0, 0.0, 0.0, note="unchanged")
            continue
        if key in earlier:
            ours = accumulation.added(ours, earlier[key], exact)
            if ours is None and theirs is None and exact is None:
                continue  # Only the earlier call used this weight.
        if adapts_dtype and ours is not None and theirs is not None and ours.is_floating_point():
            ours = ours.to(theirs.dtype)
        outcomes[key] = _broken_promise(key, compiled, eager, runs, judgement) or compare(
            key, kind, ours, theirs, exact, replace(criterion, unit=runs.plan.unit_of(key))
        )
        if exact is None or exact.numel():
            judgement.computed.add(key)
    return outcomes


def _earlier_gradients(all_calls: Sequence[Observation], runs: ReferenceRuns) -> dict[str, Tensor]:
    """Those that the compiled run found in place. The others do without, to save memory."""
    before = all_calls[runs.call - 1] if runs.plan.accumulates_in(runs.call) else {}
    keys = (f"{name}.grad" for name, _ in runs.plan.module.named_parameters())
    return {key: before[key].value for key in keys if key in before}


def _broken_promise(
    key: str, compiled: Observation, eager: Observation, runs: ReferenceRuns, judgement: Judgement
) -> Finding | None:
    ours, theirs = (run[key].traits if key in run else None for run in (compiled, eager))
    # An exported program, or another device, promises only values.
    if not (ours and theirs and runs.plan.compilation.uses_dynamo):
        return None
    if ours.place.shape != theirs.place.shape:
        return None
    if ours.layout != theirs.layout:
        judgement.other_strides.append(key)
    training = runs.plan.calls[runs.call].training
    note = broken_promise(ours, theirs, training, lambda: runs.sure_aliases.get(key, set()))
    return (
        Finding(key, compiled[key].kind, Verdict.FAIL, error=math.inf, note=note) if note else None
    )


def _second_look(
    suspects: Mapping[str, Suspect], runs: ReferenceRuns, is_proved: bool
) -> list[str]:
    """Gives each suspect the samples that it needs. Returns the keys that eager cannot repeat."""
    again = _changed_in_eager(suspects, runs)
    # Sums in a changing order leave float64 alone. Anything else would pass for rounding.
    if again and (erratic := _changed_in_float64(again, suspects, runs)):
        return erratic
    pending = dict(suspects)
    for sample in range(SAMPLES_FOR_A_NEAR_MISS):
        reorders_sums = is_proved and sample >= _SAMPLES_IN_EAGERS_ORDER
        pending = _still_pending(pending, runs, sample, reorders_sums=reorders_sums)
        worst = max((suspect.finding().ratio for suspect in pending.values()), default=0)
        if not pending or (sample + 1 >= SAMPLES and worst > _NEAR_MISS):
            break
    # Only for a near miss, since these can be wide enough to hide a needless cast.
    if is_proved and worst <= _NEAR_MISS:
        for sample in range(SAMPLES, SAMPLES + _SAMPLES_THAT_ERR_ALIKE):
            pending = pending and _still_pending(pending, runs, sample, errs_alike=True)
    return [key for key, value in again.items() if suspects[key].eager_differs(value)]


def _still_pending(
    pending: Mapping[str, Suspect], runs: ReferenceRuns, sample: int, **how: bool
) -> dict[str, Suspect]:
    """After one more sample."""
    observation = runs.rounded(sample, **how)
    for key, suspect in pending.items():
        suspect.add_sample(runs.value(observation, key) if observation else None)
    return {key: s for key, s in pending.items() if not _is_final(s.finding(), sample + 1)}


def _changed_in_eager(
    suspects: Mapping[str, Suspect], runs: ReferenceRuns
) -> dict[str, Tensor | None]:
    """The values of a second eager run, where they differ from the first's."""
    observation = runs.eager()
    values = {key: runs.value(observation, key) for key in suspects}
    return {
        key: None if value is None else value.cpu()
        for key, value in values.items()
        if suspects[key].eager_differs(value)
    }


def _changed_in_float64(
    keys: Iterable[str], suspects: Mapping[str, Suspect], runs: ReferenceRuns
) -> list[str]:
    observation = runs.float64()
    return [key for key in keys if suspects[key].reference_differs(runs.value(observation, key))]


def _is_final(finding: Finding, samples: int) -> bool:
    """Whether more samples, which only widen the bound, could still help."""
    if finding.error is None or finding.error == float("inf"):
        return True
    if finding.verdict is Verdict.UNCHECKED:
        return finding.ratio <= 1 or samples >= _SAMPLES_FOR_UNCHECKED
    return finding.verdict is Verdict.PASS


def some(keys: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(keys))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return ", ".join(distinct[:3]) + more
