"""No compiler: the device's own kernels, against eager and float64 on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.compilation import Tally
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.plan import NoEffectError, Plan
from pytest_e2e_accuracy.checker.randomness.dropout_sites import ATTENTION_RATE
from pytest_e2e_accuracy.torch_compat import precompiled


def eager_device(plan: Plan) -> Plan:
    plan.require_no_hooks()  # A hook would draw other numbers on each device.
    plan = replace(plan, eager_on_cpu=True).compiled(entry=_counted, uses_dynamo=False)
    return plan.with_effect("eager_device", _effect)


@runs_their_code
def _counted(module: nn.Module, compiler: Compiler) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with precompiled.ignored(), _Counting(compiler.tally):
            return module(*args, **kwargs)

    return call


def _effect(compiled: CompiledRun) -> str:
    device = compiled.plan.device.type
    if not (count := compiled.tally.total(device)):
        raise NoEffectError(f"the model computed nothing on {device}")
    return f"Calls that ran on {device}, without a compiler: {count}."


class _Counting(TorchFunctionMode):
    """Also takes the dropout out of attention, whose mask no other device could be given."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally

    @runs_their_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (rate := ATTENTION_RATE.get(func)) and rate.get(args, kwargs):
            args, kwargs = rate.replaced(args, kwargs, 0.0)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._tally.add(result.device.type)
        return result
