"""Weights that a model uses but does not own. No run has its own copy of them, or their keys."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model.callables import CallableModule
from pytest_e2e_accuracy.checker.model.tensors import distinct_tensors
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.torch_compat import operators


def with_own_weights(plan: Plan) -> Plan:
    """A function is refused, before it can change such a weight. A module gets a note."""
    call = plan.calls[0]
    if isinstance(plan.module, CallableModule):
        instance = plan.instance()
        instance.run(replace(call, input_gradients=False), _RefusingOthers(instance.module))
    inputs = call.inputs.values() if isinstance(call.inputs, dict) else call.inputs
    if any(isinstance(value, nn.Module) and value.state_dict() for value in inputs):
        return plan.with_notes("The weights of a module among the inputs are not checked.")
    return plan


class _RefusingOthers(operators.OperatorMode):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._own = set(map(id, module.parameters()))

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in distinct_tensors((args, kwargs)):
            if isinstance(tensor, nn.Parameter) and id(tensor) not in self._own:
                raise InputError(
                    f"the function uses a weight of shape {tuple(tensor.shape)} that could not be"
                    " copied: hold its module in a variable of the function's own file or closure,"
                    " or make the function the forward of a module that owns it"
                )
        return operator(*args, **kwargs)
