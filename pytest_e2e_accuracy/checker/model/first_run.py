"""Runs a model eagerly, before any compiler can be blamed, and fits the plan's calls to it."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import torch

from pytest_e2e_accuracy.attribution import is_ours
from pytest_e2e_accuracy.checker.hardware.allocator import is_out_of_memory
from pytest_e2e_accuracy.checker.model.instance import Observation, unchanged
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


def fitted_to_eager(plan: Plan) -> Plan:
    is_scaled = plan.calls[0].training and plan.precision.compute == torch.float16
    scale, tried = _FLOAT16_FIRST_SCALE if is_scaled else 1.0, []
    with plan.weights.on_card():
        while scale not in tried:
            tried.append(scale)
            plan, peak = _run_both_calls(plan.with_all_calls(gradient_scale=scale))
            scale = _better_scale(scale, peak) if is_scaled else scale
    return plan.with_all_calls(gradient_scale=min(scale, tried[-1]))


def with_call_if_accepted(plan: Plan, inputs: Inputs, edge: str = "") -> Plan | None:
    """None if eager refuses these inputs, or makes more NaNs of them than of the last."""
    longer, instance = plan.with_call(inputs, edge), plan.instance()
    try:
        before, after = (_not_finite(instance.run(call)) for call in longer.calls[-2:])
    except Exception as error:
        if is_out_of_memory(error) or is_ours(error):
            raise
        return None
    return longer if after <= before else None


def _run_both_calls(plan: Plan) -> tuple[Plan, float]:
    """Also returns the largest gradient. Gives up what is our addition, where eager refuses it."""
    first, second = plan.calls
    instance, peaks, recorders = plan.instance(), [], list[Recorder]()
    try:
        for call in plan.calls:
            observation: Observation = {}  # Frees the last call's tensors first.
            observation = instance.run(call, recorder := Recorder())
            peaks.append(_gradient_peak(observation))
            recorders.append(recorder)
    except Exception as error:
        if is_out_of_memory(error) or is_ours(error):
            raise
        if first.training and first.input_gradients and _NO_DERIVATIVE.search(str(error)):
            # A float input may be a mask, a weight or a target.
            note = "The inputs' gradients are not checked: eager has none."
            plan = plan.with_all_calls(input_gradients=False).with_notes(note)
        elif peaks and second.inputs is not first.inputs:
            note = "The second call repeats the inputs: eager refuses others."
            plan = plan.with_all_calls(inputs=first.inputs).with_notes(note)
        else:
            raise
    else:
        after_first, closed = _but_gradients(observation), ", ".join(instance.closed[:3])
        del instance, observation
        plan = replace(
            plan,
            random_operators=frozenset().union(*(each.operators for each in recorders)),
            repeats_draws=has_repeats(each.drawn() for each in recorders),
            arithmetic=recorders[-1].arithmetic_outside,
        ).with_notes(closed and f"Any tensors in {closed} are not checked: it cannot be opened.")
        return _fitted_to_a_call_alone(plan, after_first), max(peaks)
    return _run_both_calls(plan)


def _fitted_to_a_call_alone(plan: Plan, after_first: Values) -> Plan:
    """Without the first call, and without a dispatch mode. Usually neither makes a difference."""

    def alone(mode: Recorder | None) -> Values:
        return _but_gradients(plan.instance().run(plan.calls[1], mode))

    if plan.between_calls:
        return plan
    bare = None if plan.random_operators else alone(None)
    if bare is not None and _are_equal(after_first, bare):
        return replace(plan, keeps_state=False)
    watched = alone(Recorder())
    plan = replace(plan, keeps_state=not _are_equal(after_first, watched))
    if bare is None or _are_close(watched, bare, _ROUNDING_UNITS * plan.precision.unit):
        return plan
    if not _are_equal(watched, alone(Recorder())):  # It is erratic, which the verdict will say.
        return plan
    return replace(plan, bears_modes=False, arithmetic=0).with_notes(_WITHOUT_MODES)


def _but_gradients(observation: Observation) -> Values:
    return {key: seen.value for key, seen in observation.items() if seen.kind != "gradient"}


def _are_equal(one: Values, other: Values) -> bool:
    return all(key in other and unchanged(value, other[key]) for key, value in one.items())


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
