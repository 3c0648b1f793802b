"""What a check will do. Variants and triage make new plans from it, and nothing changes one."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile.compilation import Compilation, Watcher
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.model import mixed
from pytest_e2e_accuracy.checker.model.call import Call
from pytest_e2e_accuracy.checker.model.copying import convert, copy_inputs, copy_module
from pytest_e2e_accuracy.checker.model.instance import Instance, Observation, call_with, thinned
from pytest_e2e_accuracy.checker.model.other_inputs import all_fresh_inputs
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS, Precision, as_built
from pytest_e2e_accuracy.checker.model.shared_weights import SharedWeights
from pytest_e2e_accuracy.checker.model.tensors import distinct_tensors
from pytest_e2e_accuracy.checker.model.user_hooks import PythonState, change_between_calls
from pytest_e2e_accuracy.checker.model.weight_steps import take_steps
from pytest_e2e_accuracy.checker.randomness.dropout_sites import make_rates_vanish
from pytest_e2e_accuracy.result import Finding
from pytest_e2e_accuracy.suites.workload import Inputs, Workload
from pytest_e2e_accuracy.variants import parts

if TYPE_CHECKING:
    from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun

Transform = Callable[["Plan"], "Plan"]
Effect = Callable[["CompiledRun"], str]
"""Returns a sentence on what shows that a variant was at work, or raises `NoEffectError`."""


class NotApplicableError(Exception):
    """The variant has nothing to act on in this model. The case is skipped."""


class NoEffectError(Exception):
    """The variant should have changed the run, and did not. The case cannot pass."""


@dataclass(frozen=True)
class Challenge:
    """A call that eager refuses, for the compiled model after all others."""

    key: str
    call: Call
    judge: Callable[[Challenge, Instance], Finding | None]
    overwritten: str = ""
    """The input that is changed before backward."""


@dataclass(frozen=True, eq=False)
class Plan:
    """It may be sent to other processes, so its functions are named ones, or partials of them."""

    module: nn.Module
    """On the host, already rounded to the case's dtype. Every run gets its own copy."""
    calls: tuple[Call, ...]
    precision: Precision
    device: torch.device
    reference_device: torch.device
    compilation: Compilation = field(default_factory=Compilation)
    tolerance: float = 1.0
    units: Mapping[str, float] = field(default_factory=dict)
    """Of a mixed model's keys."""
    eager_on_cpu: bool = False
    has_given_inputs: bool = False
    """The second call's come from the suite, and are not derived from the first's."""
    accumulates: bool = False
    """In the compiled run, the third call adds its gradients to the second's."""
    keeps_state: bool = True
    """Whether a call depends on the earlier ones, which must then run before it."""
    random_operators: frozenset[str] = frozenset()
    live_dropout: bool = True
    repeats_draws: bool = False
    """Whether eager draws the same numbers twice, as a model that seeds itself does."""
    bears_modes: bool = True
    """False if eager's results change under any dispatch mode. No run then has one."""
    arithmetic: int = 0
    """Of eager's second forward pass; 0 where the compiled share is not to be measured."""
    min_compiled: float = 0.0
    between_calls: Callable[[Any, int], object] | None = None
    python_state: PythonState | None = None
    challenges: tuple[Challenge, ...] = ()
    resized_inputs: Inputs | None = None
    """The suite's own, in another batch size and length."""
    ranks: int = 1
    """The processes that a distributed variant is to use."""
    calls_by_rank: tuple[tuple[Call, ...], ...] = ()
    ranks_per_model: int = 1
    """Neighbours that compute one call together."""
    alterations: tuple[Callable[[nn.Module], nn.Module], ...] = ()
    """What variants did to the model, for another process to do to the one that it builds."""
    effects: tuple[tuple[str, Effect], ...] = ()
    """With the name of each one's variant."""
    follow_up: Callable[[CompiledRun], Plan] | None = None
    """What to check next, once this plan has passed."""
    notes: tuple[str, ...] = ()
    weights: SharedWeights = field(default_factory=SharedWeights)

    @classmethod
    def of(
        cls,
        workload: Workload,
        case: Case,
        compilation: Compilation,
        reference_device: torch.device,
    ) -> Plan:
        precision, device = PRECISIONS[case.dtype], torch.device(case.device)
        first, second = workload.inputs, workload.second_inputs
        if second is None:
            second = all_fresh_inputs(first, survives_refusal=device == CPU)
            third = all_fresh_inputs(second, survives_refusal=device == CPU)
        else:
            third = first
        rounded = (copy_inputs(inputs, CPU, precision.cast) for inputs in (first, second, third))
        calls = tuple(
            Call(inputs, case.training, case.seed * 1000 + n, step=n)
            for n, inputs in enumerate(rounded)
        )
        resize = workload.resized_inputs if "dynamic" in parts(case.variant) else None
        resized = copy_inputs(resize(), CPU, precision.cast) if resize else None
        built = _materialised(workload)
        kept = {id(w): convert(w, CPU, None) for w in mixed.kept_in_float32(built, precision.cast)}
        module = copy_module(built, CPU, precision.cast, kept)
        if kept or not precision.casts:
            of_inputs = mixed.float_dtypes(distinct_tensors(calls[0].inputs))
            precision = as_built((*mixed.weight_dtypes(module), *of_inputs))
        hook = workload.python_state
        return cls(
            _in_mode(module, case.training),
            calls,
            precision,
            device,
            reference_device,
            compilation,
            case.tolerance,
            has_given_inputs=workload.second_inputs is not None,
            accumulates=case.training and not workload.between_calls,  # It may replace a layer.
            resized_inputs=resized,
            ranks=case.ranks,
            min_compiled=case.min_compiled,
            between_calls=workload.between_calls,
            python_state=PythonState(hook, workload.module, module) if hook else None,
        ).with_notes(*mixed.notes_on_cast(built, module))

    def instance(
        self,
        precision: Precision | None = None,
        device: torch.device | None = None,
        given: Mapping[int, Tensor] | None = None,
        is_parked: bool = False,
        step: int = 0,
    ) -> Instance:
        """`given` has the large weights after `step` changes, where they are not to be copied."""
        precision, device = precision or self.precision, device or self.device
        if given is None and (precision, device) == (self.precision, self.device):
            given = self.weights.narrow(self.module, device, step)
        module = copy_module(self.module, device, precision.cast, given)
        hook, narrow = self.between_calls, self.dtype_of
        pairs = zip(mixed.named_weights(self.module), mixed.named_weights(module), strict=True)
        for (name, original), (_, weight) in pairs if step else ():
            if id(original) not in (given or ()):
                take_steps([weight], range(step), narrow(name))
        if not self.live_dropout:
            make_rates_vanish(module)
        between = partial(change_between_calls, hook, narrow) if hook else None
        instance = Instance(
            module, device, precision, narrow, step, None, between, self.python_state
        )
        if not is_parked:
            instance.note_weights()
        return instance

    def dtype_of(self, weight: str) -> torch.dtype:
        return self.precision.cast or self._dtypes.get(weight, torch.float32)

    @cached_property
    def _dtypes(self) -> dict[str, torch.dtype]:
        return {name: weight.dtype for name, weight in mixed.named_weights(self.module)}

    def unit_of(self, key: str) -> float:
        return self.units.get(re.sub(r"^rank\d+:", "", key), self.precision.unit)

    def first_step(self, call: int) -> int:
        """That of the weights which a run of this call, counted from 0, starts from."""
        return 0 if self.keeps_state else self.calls[call].step

    def accumulates_in(self, call: int) -> bool:
        return self.accumulates and call == 2

    def judged_part(self, observation: Observation, call: int) -> Observation:
        """A follow-up may go on from the gradients, and so needs them whole."""
        return thinned(observation) if call in (1, 2) and not self.follow_up else observation

    def require_no_hooks(self) -> None:
        if self.between_calls or self.python_state:
            raise NotApplicableError("it cannot follow between_calls and python_state")

    def altered(self, alter: Callable[[nn.Module], nn.Module]) -> Plan:
        """For all runs. `alter` gets a copy of the model that shares this one's weights."""
        weights = {id(weight): weight.data for weight in self.module.parameters()}
        module = alter(copy_module(self.module, CPU, None, weights))
        return replace(self, module=module, alterations=(*self.alterations, alter))

    def compiled(self, **changes: Any) -> Plan:
        return replace(self, compilation=replace(self.compilation, **changes))

    def with_settings(self, settings: Mapping[str, Any]) -> Plan:
        return self.compiled(variant_settings={**self.compilation.variant_settings, **settings})

    def with_watcher(self, watcher: Watcher) -> Plan:
        return self.compiled(watchers=(*self.compilation.watchers, watcher))

    def with_effect(self, variant: str, effect: Effect) -> Plan:
        return replace(self, effects=(*self.effects, (variant, effect)))

    def with_notes(self, *notes: str) -> Plan:
        return replace(self, notes=(*self.notes, *filter(None, notes)))

    def with_call(self, inputs: Inputs, edge: str = "") -> Plan:
        """One more, like the last but for its inputs and seed."""
        last, inputs = self.calls[-1], copy_inputs(inputs, CPU, self.precision.cast)
        call = replace(last, inputs=inputs, seed=last.seed + 1, edge=edge)
        return replace(self, calls=(*self.calls, call))

    def with_all_calls(self, **changes: Any) -> Plan:
        return replace(self, calls=tuple(replace(call, **changes) for call in self.calls))

    def with_inputs(self, change: Callable[[Inputs], Inputs]) -> Plan:
        calls = tuple(replace(call, inputs=change(call.inputs)) for call in self.calls)
        resized = self.resized_inputs and change(self.resized_inputs)
        return replace(self, calls=calls, resized_inputs=resized)


@runs_their_code
def _in_mode(module: nn.Module, training: bool) -> nn.Module:
    """In the model's own mode, a part that was set apart, such as a frozen norm, stays so."""
    is_own = module.training == training
    apart = [part for part in module.modules() if is_own and part.training != training]
    module.train(training)
    for part in apart:
        part.training = not training
    return module


@runs_their_code
def _materialised(workload: Workload) -> nn.Module:
    """A lazy module gets its parameters in its first call."""
    module: nn.Module = workload.module
    if not any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
        return module
    module, inputs = copy.deepcopy((module, workload.inputs))
    with torch.no_grad():
        call_with(module, inputs)
    return module
