"""A model that the caller has in hand, in whatever form, made ready for the check."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import nn

from pytest_e2e_accuracy.case import AS_BUILT, DTYPES, TF32, Case
from pytest_e2e_accuracy.checker.attempt import Given, check_case
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.arguments import compilation_of
from pytest_e2e_accuracy.checker.hardware import devices, environment
from pytest_e2e_accuracy.checker.model import mixed
from pytest_e2e_accuracy.checker.model.callables import OWNER, CallableModule
from pytest_e2e_accuracy.checker.model.tensors import distinct_tensors
from pytest_e2e_accuracy.checker.randomness.torch_state import allows_tf32
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Attempt
from pytest_e2e_accuracy.suites.workload import Workload, as_inputs
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat import precompiled

_OWNER = re.compile(rf"(?<![^.:]){OWNER}\.")
_FOR_SUITES = ("attention", "batch_size", "pretrained")


@dataclass(frozen=True)
class InHand:
    name: str
    workload: Workload
    backend: str | backends.Backend
    compile: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        model: Any,
        inputs: Any,
        backend: str | backends.Backend | None = None,
        compile: Mapping[str, Any] | None = None,
    ) -> InHand:
        """What is already compiled keeps its backend and arguments, unless others are given."""
        workload = model if isinstance(model, Workload) else Workload(model, as_inputs(inputs))
        if workload is model and inputs is not None:
            raise InputError("a Workload has its own inputs: give no others")
        if not callable(workload.module) or isinstance(workload.module, type):
            raise InputError(f"the model must be a module or a function, not {workload.module!r}")
        if not isinstance(compile, Mapping | None):
            raise InputError(f"compile must be a dict of torch.compile's arguments: {compile!r}")
        own = precompiled.arguments_of(workload.module)
        own_backend = own.pop("backend", "inductor")
        # Inductor keeps a mode as the options that it stands for.
        if backend not in (None, own_backend) or {"mode", "options"} & set(compile or ()):
            own = {name: value for name, value in own.items() if name not in ("mode", "options")}
        inner = precompiled.uncompiled(workload.module)
        name = getattr(inner, "__name__", type(inner).__name__)
        if isinstance(owner := getattr(inner, "__self__", None), nn.Module | torch.Tensor):
            name = f"{type(owner).__name__}.{name}"
        module = inner if isinstance(inner, nn.Module) else CallableModule(inner)
        workload = replace(workload, module=module, inputs=as_inputs(workload.inputs))
        return cls(name, workload, backend or own_backend, {**own, **(compile or {})})

    @property
    def dtype(self) -> str:
        module = self.workload.module
        tensors = [*module.parameters()] or distinct_tensors(self.workload.inputs)
        if len(mixed.float_dtypes((*tensors, *module.buffers()))) > 1:
            return AS_BUILT
        names = (str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
        return next((name for name in names if name in DTYPES), DTYPES[0])

    @property
    def mode(self) -> str:
        return "training" if self.workload.module.training else "inference"

    def check(self, case: Case, follows_tf32: bool) -> tuple[Case, Attempt]:
        """Also returns the case as it ran: in tf32, if it follows the user's switches there."""
        backends.import_modules(case.imports)  # It may bring the device.
        device = devices.resolve_device(case.device)
        devices.resolve_device(case.reference_device)
        compilation_of(self.backend, case.options, self.compile)
        backend = self.backend
        if not isinstance(backend, str):
            backend = f"<{getattr(backend, '__name__', type(backend).__name__)}>"
        case = replace(case, device=str(device), backend=backend)
        if torch.accelerator.is_available() and hasattr(card := torch.get_device_module(), "init"):
            card.init()  # Until then, its seed cannot be read and put back.
        given = Given(self.workload, self.backend, self.compile)
        # Under the caller's inference mode, training would have no gradients to check.
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            may_be_tf32 = follows_tf32 and case.dtype == "float32" and allows_tf32()
            if may_be_tf32 and devices.multiplies_in_tf32(device):
                case = replace(case, dtype=TF32)
            attempt = check_case(case, Supervision(), given)
        findings = tuple(replace(f, key=_OWNER.sub("", f.key)) for f in attempt.findings)
        return case, replace(attempt, findings=findings, notes=(*attempt.notes, *self._notes(case)))

    def _notes(self, case: Case) -> Iterator[str]:
        for name in _FOR_SUITES:
            if getattr(case, name):
                yield f"{name} is for a suite's models, and changed nothing."
        if case.dtype != TF32 and allows_tf32():
            yield "Your float32 matmul precision was not followed: the check runs with 'highest'."
        _, *parts = self.workload.module.modules()
        if any(map(precompiled.arguments_of, parts)):
            yield f"Parts that were already compiled are compiled anew, by {case.backend}."


@cache
def environment_of(name: str) -> dict[str, Any]:
    device = torch.device(name)
    return environment.describe(device, devices.card_memories(device))
