"""For a mixed model, the coarsest precision that each key passes through."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model.precision import ROUNDED_DTYPES, unit_of
from pytest_e2e_accuracy.checker.model.traits import storage_address
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.torch_compat import operators

_FINEST = unit_of(torch.float32)


def with_units_of_keys(plan: Plan) -> Plan:
    if plan.precision.casts or not plan.bears_modes:
        return plan
    instance, trace, units = plan.instance(), _Trace(), dict[str, float]()
    for call in plan.calls:
        with trace:
            observation = instance.run(call)
        for key, seen in observation.items():
            units[key] = max(units.get(key, _FINEST), trace.unit(seen.value))
    unit = max(map(unit_of, trace.dtypes), default=_FINEST)
    precision = replace(plan.precision, unit=unit, mixes=frozenset(trace.dtypes))
    return replace(plan, precision=precision, units=units)


class _Trace(operators.OperatorMode):
    """Hands the coarsest rounding so far from each operator's arguments to its results."""

    opens_subclasses = True

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self._units: WeakKeyDictionary[torch.UntypedStorage, float] = WeakKeyDictionary()

    def unit(self, tensor: Tensor) -> float:
        if not storage_address(tensor):  # What cannot be followed has at least its own dtype's.
            return unit_of(tensor.dtype)
        return self._units.get(tensor.untyped_storage(), _FINEST)

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        name = operators.operator_name(operator)
        if operator.is_view and name != "to":
            return result
        given = _tensors((args, kwargs))
        inherited = max(map(self.unit, given), default=_FINEST)
        is_copy = name in (*operators.COPIES, "to", "_to_copy", "copy_")
        for made in _tensors((result, *operators.written_arguments(operator, args, kwargs))):
            is_exact = not given or (is_copy and all(t.dtype == made.dtype for t in given))
            rounds = made.dtype in ROUNDED_DTYPES and not is_exact
            self.dtypes |= {made.dtype} if rounds else set()
            if storage_address(made):
                own = unit_of(made.dtype) if rounds else _FINEST
                self._units[made.untyped_storage()] = max(inherited, own, self.unit(made))
        return result


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in operators.leaves(tree) if isinstance(leaf, Tensor)]
