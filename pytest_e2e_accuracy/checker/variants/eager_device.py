"""No compiler: the device's own kernels, against eager and float64 on the CPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun, Compiler
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.model.step import Observed
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.procedure import NoEffectError, Procedure
from pytest_e2e_accuracy.checker.randomness.dropout_sites import ATTENTION_RATE
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns


class EagerDevice(Procedure):
    uses_dynamo = False
    _calls: Counter[str]
    """By the type of device that has the result."""

    def adjusted(self, case: Case) -> Case:
        # A suspect costs up to 64 more runs, all of them on the CPU.
        size = "shallow" if case.size == "auto" and not case.pretrained else case.size
        return replace(case, reference_device="cpu", size=size)

    def run(self, compiler: Compiler, subject: Subject) -> CompiledRun:
        compiled = compiler.run(subject)
        if subject.precision.autocast:
            # Each device has its own list of what autocast keeps in float32.
            on_cpu = subject.instance(device=CPU).run(subject.steps[0])
            for observation in compiled.observations:
                for key, (kind, value) in observation.items():
                    if key in on_cpu and value.is_floating_point():
                        observation[key] = Observed(kind, value.to(on_cpu[key].value.dtype))
        return compiled

    def compile(self, module: nn.Module, backend: Backend) -> Callable[..., Any]:
        self._calls = Counter()

        def call(*args: Any, **kwargs: Any) -> Any:
            with _Counting(self._calls):
                return module(*args, **kwargs)

        return call

    def reference_runs(self, subject: Subject, compiled: CompiledRun) -> list[ReferenceRuns]:
        subject.attention.pop("eager", None)
        return super().reference_runs(replace(subject, device=CPU), compiled)

    def effect(self, compiled: CompiledRun) -> str:
        device = self.case.device.partition(":")[0]
        if not self._calls[device]:
            raise NoEffectError(f"the model computed nothing on {device}")
        return f"Calls that ran on {device}, without a compiler: {self._calls[device]}."


class _Counting(TorchFunctionMode):
    """Also takes the dropout out of attention, whose mask no other device could be given."""

    def __init__(self, calls: Counter[str]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (rate := ATTENTION_RATE.get(func)) and rate.get(args, kwargs):
            args, kwargs = rate.replaced(args, kwargs, 0.0)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._calls[result.device.type] += 1
        return result
