"""Wraps the kernels of a generated module, to keep what each call reads and writes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model.tensors import with_same_strides
from pytest_e2e_accuracy.torch_compat import operators
from pytest_e2e_accuracy.torch_compat.generated import GeneratedCode, Kernel, Parameter
from pytest_e2e_accuracy.triage.portable import was_overrun, with_guard


@dataclass
class Launch:
    """One launch of a kernel. Its tensors are copies on the host."""

    kernel: Kernel
    buffers: list[str]
    before: list[Any]
    homes: dict[int, tuple[str, int, int]] = field(default_factory=dict)
    """Each tensor's device, a number for its storage, and its offset there in bytes."""
    settled: dict[str, Tensor] = field(default_factory=dict)
    """The inputs that it leaves alone. It may fill a concatenation's parts and read the whole."""
    after: dict[int, Tensor] = field(default_factory=dict)
    """What it wrote, by position."""
    overran: list[str] = field(default_factory=list)
    """The buffers past whose end it wrote."""
    tuning: dict[str, Any] = field(default_factory=dict)
    """The block sizes and other settings that Triton's autotuner chose."""


class Recording:
    """While `calls` is a list, each launch is added to it."""

    def __init__(
        self,
        module: Any,
        code: GeneratedCode,
        rewritten: Collection[str],
        on_launch: Callable[[Launch | None], None],
    ) -> None:
        self.calls: list[Launch] | None = None
        self._code, self._rewritten, self._on_launch = code, rewritten, on_launch
        self._latest: dict[str, Tensor] = {}
        for name, kernel in code.kernels.items():
            launch = partial(self._launch, kernel, getattr(module, name))
            setattr(
                module, name, launch if kernel.language == "cpp" else SimpleNamespace(run=launch)
            )
        for device in ("cpu", "cuda", "xpu"):
            setattr(module, f"empty_strided_{device}", partial(_allocate, device))

    def start(self) -> None:
        self.calls = []

    def stop(self) -> list[Launch]:
        calls, self.calls, self._latest = self.calls or [], None, {}
        return calls

    @runs_their_code
    def _launch(self, kernel: Kernel, compiled: Any, *args: Any, **kwargs: Any) -> None:
        run = compiled if kernel.language == "cpp" else compiled.run
        buffers = self._code.arguments.get(sys._getframe(1).f_lineno)
        if self.calls is None or buffers is None:
            run(*args, **kwargs)
            return
        with operators.unobserved():
            call = self._begin(kernel, buffers, args)
            self._on_launch(call)
            run(*args, **kwargs)
            for position, value, parameter in _tensors(kernel, args):
                if parameter.is_written and not parameter.is_only_loaded:
                    call.after[position] = self._latest[buffers[position]] = snapshot(value)
                    call.overran += [buffers[position]] * was_overrun(value)
        self._on_launch(None)
        call.tuning = _launch_settings(compiled)
        self.calls.append(call)

    def _begin(self, kernel: Kernel, buffers: list[str], args: tuple[Any, ...]) -> Launch:
        call = Launch(kernel, buffers, list(args))
        tensors = _tensors(kernel, args)
        storages = [value.untyped_storage().data_ptr() for _, value, _ in tensors]
        written = {s for s, (_, _, p) in zip(storages, tensors, strict=True) if p.is_written}
        for storage, (position, value, parameter) in zip(storages, tensors, strict=True):
            name = buffers[position]
            call.homes[position] = (
                str(value.device),
                storages.index(storage),
                value.data_ptr() - storage,
            )
            if parameter.name.startswith("out_ptr") and name not in self._rewritten:
                call.before[position] = with_same_strides(value, lambda span: span.to("meta"))
            elif storage in written or name in self._rewritten:
                call.before[position] = snapshot(value)
            else:
                if name not in self._latest:
                    self._latest[name] = snapshot(value)
                call.before[position] = call.settled[name] = self._latest[name]
        return call


def _tensors(kernel: Kernel, args: tuple[Any, ...]) -> list[tuple[int, Tensor, Parameter]]:
    pairs = enumerate(zip(args, kernel.parameters, strict=False))
    return [(n, value, parameter) for n, (value, parameter) in pairs if isinstance(value, Tensor)]


def snapshot(tensor: Tensor) -> Tensor:
    return with_same_strides(tensor.detach(), lambda span: span.to("cpu", copy=True))


def _allocate(device: str, *layout: Any) -> Any:
    with operators.unobserved():
        return with_guard(device, *layout)


def _launch_settings(compiled: Any) -> dict[str, Any]:
    if not (launchers := getattr(compiled, "launchers", None)):
        return {}
    config = launchers[0].config
    return {
        "kwargs": dict(config.kwargs),
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }
