"""Runs a model eagerly, before any compiler can be blamed, and fits the plan's calls to it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

import torch

from pytest_e2e_accuracy.attribution import is_ours
from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.model.call import Call
from pytest_e2e_accuracy.checker.model.instance import Instance, Observation, on_host
from pytest_e2e_accuracy.checker.model.other_inputs import fresh_inputs, kept_inputs
from pytest_e2e_accuracy.checker.model.tensors import is_large, unchanged
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.randomness.recorder import Recorder
from pytest_e2e_accuracy.checker.randomness.repeats import has_repeats
from pytest_e2e_accuracy.suites.workload import Inputs

_FLOAT16_FIRST_SCALE = 64.0
_FLOAT16_SCALES = (2.0**-6, 2.0**13)
_FLOAT16_PEAKS = (1.0, 2.0**13)
_NO_DERIVATIVE = re.compile("not differentiable|derivative|requires.grad")
_ROUNDING_UNITS = 32
_WITHOUT_MODES = (
    "Any dispatch mode changes this model's results, so no run had one. There was no second look,"
    " and the float64 run kept the model's own casts."
)
Values = dict[str, torch.Tensor]


@dataclass
class _Trial:
    """What eager did in a plan's calls."""

    recorders: list[Recorder] = field(default_factory=list)
    gradient_peak: float = 0.0
    not_finite: list[set[str]] = field(default_factory=list)
    """The keys, for each call."""
    results: list[Values] = field(default_factory=list)
    """But for the gradients, on the host."""
    closed: list[str] = field(default_factory=list)
    leaves_gradients_alone: bool = False


def fitted_to_eager(plan: Plan) -> Plan:
    is_scaled = plan.calls[0].training and plan.precision.compute == torch.float16
    scale, tried = _FLOAT16_FIRST_SCALE if is_scaled else 1.0, []
    with plan.weights.on_card():
        while scale not in tried:
            tried.append(scale)
            fitted, trial = _accepted(plan.with_all_calls(gradient_scale=scale), is_scaled)
            scale = _better_scale(scale, trial.gradient_peak) if is_scaled else scale
        fitted = _fitted_to_a_call_alone(_with_what_was_seen(fitted, trial), trial.results)
    return fitted.with_all_calls(gradient_scale=min(scale, tried[-1]))


def with_call_if_accepted(plan: Plan, inputs: Inputs, edge: str = "") -> Plan | None:
    """None if eager refuses these inputs, or makes more NaNs of them than of the last."""
    longer, instance = plan.with_call(inputs, edge), plan.instance()
    try:
        before, after = (_not_finite(instance.run(call)) for call in longer.calls[-2:])
    except Exception as error:
        if is_trouble(error) or is_ours(error):
            raise
        return None
    return longer if after <= before else None


def _accepted(plan: Plan, is_scaled: bool) -> tuple[Plan, _Trial]:
    """Gives up what is our addition, where eager refuses it or makes NaNs of it."""
    first, with_nans = plan.calls[0], None
    for candidate in (candidates := list(_concessions(plan))):
        trial = _Trial()
        try:
            _run_calls(candidate, trial, is_scaled)
        except Exception as error:
            if is_trouble(error) or is_ours(error):
                raise
            if first.training and first.input_gradients and _NO_DERIVATIVE.search(str(error)):
                # A float input may be a mask, a weight or a target.
                note = "The inputs' gradients are not checked: eager has none."
                plan = plan.with_all_calls(input_gradients=False).with_notes(note)
                return _accepted(plan, is_scaled)
            if not trial.recorders or (candidate is candidates[-1] and not with_nans):
                raise
            continue
        if all(keys <= trial.not_finite[0] for keys in trial.not_finite):
            return candidate, trial
        with_nans = with_nans or (candidate, trial)
        if plan.has_given_inputs and not candidate.calls[-1].step:
            break  # The NaNs are the suite's, which the verdict will say.
    assert with_nans
    return with_nans


def _concessions(plan: Plan) -> Iterator[Plan]:
    """The plan, and then ever tamer ones."""
    first, *later = (call.inputs for call in plan.calls)
    choices = [later]
    if not plan.has_given_inputs:
        choices.append([second := fresh_inputs(first), fresh_inputs(second)])
    for count, inputs in product((3, 2), (*choices, [first, first])):
        pairs = zip(plan.calls[:count], (first, *inputs), strict=False)
        tamer = replace(plan, calls=tuple(replace(call, inputs=each) for call, each in pairs))
        if count == 2:
            note = "There are only two calls: eager refuses a third."
            tamer = replace(tamer, accumulates=False).with_notes(note)
        if inputs[0] is first:
            tamer = tamer.with_notes("Later calls repeat the inputs: eager refuses others.")
        elif not plan.has_given_inputs and (kept := kept_inputs(inputs[0], first)):
            tamer = tamer.with_notes(f"The same in every call: {', '.join(kept)}.")
        yield tamer
        note = "The weights are the same in every call: eager refuses others."
        yield tamer.with_all_calls(step=0).with_notes(note)


def _run_calls(plan: Plan, trial: _Trial, is_scaled: bool) -> None:
    instance = plan.instance()
    for number, call in enumerate(plan.calls):
        observation: Observation = {}  # Frees the last call's tensors first.
        recorder = Recorder()
        if plan.accumulates_in(number):
            observation, trial.leaves_gradients_alone = _accumulating(instance, call, recorder)
        else:
            observation = instance.run(call, recorder)
        trial.recorders.append(recorder)
        trial.gradient_peak = max(trial.gradient_peak, peak := _gradient_peak(observation))
        results = {key: seen for key, seen in observation.items() if seen.kind != "gradient"}
        overflow = {"gradients"} if peak == math.inf and not is_scaled else set()
        trial.not_finite.append(_not_finite(results) | overflow)
        trial.results.append(_but_gradients(on_host(results)) if number else {})
        del results
    trial.closed = instance.closed


def _accumulating(instance: Instance, call: Call, recorder: Recorder) -> tuple[Observation, bool]:
    """Also whether forward left the gradients alone, which a whole training step does not."""
    weights, intact = list(instance.module.parameters()), list[bool]()
    # A few tell as much as all, and take no memory.
    for weight in sorted(weights, key=torch.numel)[1:]:
        weight.grad = None if is_large(weight) else weight.grad
    before = [None if weight.grad is None else weight.grad.clone() for weight in weights]

    def compare(inputs: Inputs) -> None:
        for weight, old in zip(weights, before, strict=True):
            new = weight.grad
            intact.append(new is old if new is None or old is None else unchanged(new, old))

    observation = instance.run(call, recorder, compare, accumulates=True)
    return observation, all(intact) and (bool(intact) or all(old is None for old in before))


def _with_what_was_seen(plan: Plan, trial: _Trial) -> Plan:
    closed = ", ".join(trial.closed[:3])
    uses_gradients = plan.accumulates and not trial.leaves_gradients_alone
    return replace(
        plan,
        random_operators=frozenset().union(*(each.operators for each in trial.recorders)),
        repeats_draws=has_repeats(each.drawn() for each in trial.recorders),
        arithmetic=trial.recorders[1].arithmetic_outside,
        accumulates=plan.accumulates and not uses_gradients,
    ).with_notes(
        closed and f"Any tensors in {closed} are not checked: it cannot be opened.",
        "Gradients do not accumulate: the model's forward changes them." * uses_gradients,
    )


def _fitted_to_a_call_alone(plan: Plan, in_sequence: list[Values]) -> Plan:
    """Without the earlier calls, and without a dispatch mode. Usually neither matters."""

    def alone(mode: Recorder | None, number: int = 1) -> Values:
        call = plan.calls[number]
        return _but_gradients(plan.instance(step=call.step).run(call, mode))

    def later_ones_stand_alone() -> bool:
        later = range(2, len(plan.calls))
        return all(_are_equal(alone(Recorder(), number), in_sequence[number]) for number in later)

    if plan.between_calls:
        return plan
    bare = None if plan.random_operators else alone(None)
    if bare is not None and _are_equal(bare, in_sequence[1]):
        del bare
        return replace(plan, keeps_state=not later_ones_stand_alone())
    watched = alone(Recorder())
    stands_alone = _are_equal(watched, in_sequence[1]) and later_ones_stand_alone()
    plan = replace(plan, keeps_state=not stands_alone)
    if bare is None or _are_close(watched, bare, _ROUNDING_UNITS * plan.precision.unit):
        return plan
    if not _are_equal(watched, alone(Recorder())):  # It is erratic, which the verdict will say.
        return plan
    return replace(plan, bears_modes=False, arithmetic=0).with_notes(_WITHOUT_MODES)


def _but_gradients(observation: Observation) -> Values:
    return {key: seen.value for key, seen in observation.items() if seen.kind != "gradient"}


def _are_equal(one: Values, other: Values) -> bool:
    return one.keys() == other.keys() and all(unchanged(one[key], other[key]) for key in one)


def _are_close(one: Values, other: Values, bound: float) -> bool:
    pairs = ((v, other[k]) for k, v in one.items() if k in other and v.shape == other[k].shape)
    floats = ((a, b) for a, b in pairs if a.is_floating_point() or a.is_complex())
    return not any(torch.dist(a, b) > bound * torch.linalg.vector_norm(b) for a, b in floats)


def _not_finite(observation: Observation) -> set[str]:
    return {key for key, (_, value, _) in observation.items() if not value.isfinite().all()}


def _gradient_peak(observation: Observation) -> float:
    gradients = (value for kind, value, _ in observation.values() if kind == "gradient")
    peaks = [gradient.abs().max().float() for gradient in gradients if gradient.numel()]
    return float(torch.stack(peaks).max().nan_to_num(math.inf, math.inf)) if peaks else 0.0


def _better_scale(scale: float, peak: float) -> float:
    """Keeps float16 gradients clear of underflow and overflow, as a gradient scaler would."""
    if peak > _FLOAT16_PEAKS[1]:
        return max(scale / 16, _FLOAT16_SCALES[0])
    if 0 < peak < _FLOAT16_PEAKS[0]:
        return min(scale * 2.0 ** math.ceil(math.log2(16 / peak)), _FLOAT16_SCALES[1])
    return scale
