"""Saves, from a run that fails, the graphs and the data that a script can be made from."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.model.call import Call
from pytest_e2e_accuracy.checker.model.copying import copy_inputs
from pytest_e2e_accuracy.checker.model.mixed import named_weights
from pytest_e2e_accuracy.checker.model.tensors import named_tensors
from pytest_e2e_accuracy.checker.model.weight_steps import factors_of
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.randomness.dropout_sites import plan_dropout
from pytest_e2e_accuracy.torch_compat import configs, operators
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.model_map import ModelMap
from pytest_e2e_accuracy.triage.repro.listing import held_tensors, make_listing


class Capture:
    def __init__(self, plan: Plan, model: ModelMap, journal: Journal, calls: int) -> None:
        self._plan, self._model, self._journal, self._calls = plan, model, journal, calls
        operators.require_tensor_tools()
        self._defaults = self._settings()
        self._graphs = 0
        self._add_model()

    def _add_model(self) -> None:
        plan, precision = self._plan, self._plan.precision
        calls = plan.calls[: self._calls]
        kinds = {type(weight) for _, weight in named_weights(plan.module)}
        self._journal.add(
            "model",
            {
                "device": str(plan.device),
                "dtype": str(precision.storage),
                "training": calls[0].training,
                "apart": [
                    n for n, m in plan.module.named_modules() if m.training != calls[0].training
                ],
                "input_gradients": calls[0].input_gradients,
                "autocast": precision.autocast and str(precision.autocast),
                "tf32": precision.tf32,
                "scale": calls[0].gradient_scale,
                "libraries": sorted(
                    {
                        k.__module__.partition(".")[0]
                        for k in kinds
                        if operators.is_foreign_subclass(k)
                    }
                ),
                "draws": bool(plan.random_operators),
                "between_calls": plan.between_calls is not None,
                "python_state": plan.python_state is not None,
                "arguments": dict(plan.compilation.arguments),
                "backend_arguments": dict(plan.compilation.backend_arguments),
            },
        )
        with self._tolerating("the model's inputs"):
            inputs = [[tensor for _, tensor in named_tensors(call.inputs)] for call in calls]
            torch.save(inputs, self._journal.folder / "model-inputs.pt")
        with self._tolerating("the model's calls"):
            torch.save(list(self._whole_calls()), self._journal.folder / "model-calls.pt")

    def _whole_calls(self) -> Iterator[dict[str, Any]]:
        """Up to the one that failed, and no fewer than could overwrite its results."""
        plan, step = self._plan, 0
        weights = list(named_weights(plan.module))

        def described(call: Call, **particulars: Any) -> dict[str, Any]:
            usual = {"factors": {}, "accumulates": False, "refusal": "", "overwritten": ""}
            return {
                "inputs": copy_inputs(call.inputs, CPU, None),
                "seed": call.seed,
                **usual,
                **particulars,
            }

        for number, call in enumerate(plan.calls[: max(self._calls, 3)]):
            factors = factors_of(weights, step) if call.step > step else {}
            yield described(call, factors=factors, accumulates=plan.accumulates_in(number))
            step = call.step
        for each in plan.challenges:
            yield described(each.call, refusal=each.key, overwritten=each.overwritten)

    def add_graph(
        self, graph: fx.GraphModule, inputs: Sequence[Any]
    ) -> Callable[[Sequence[Any]], None]:
        """Returns a function that saves the inputs of one later call too."""
        self._graphs += 1
        name, device = f"graph-{self._graphs}", self._plan.device.type
        held = list(held_tensors(graph).values())

        def save(values: Sequence[Any], call: int = 2) -> None:
            if not (path := self._journal.folder / f"{name}-call-{call}.pt").exists():
                with self._tolerating("a graph's inputs"):
                    torch.save([plain(value) for value in (*values, *held)], path)

        save(inputs, call=1)
        is_autocast = torch.is_autocast_enabled(device)
        modes = {
            "training": torch.is_grad_enabled(),
            "autocast": str(torch.get_autocast_dtype(device)) if is_autocast else None,
        }
        # Inductor draws other numbers than eager. A vanishing dropout rate keeps its kernels as
        # they are; eager's draws keep the masks, and serve for other random operators too.
        for draws in dict.fromkeys((False, bool(self._plan.random_operators))):
            with self._tolerating("a graph"):
                planned = copy.deepcopy(graph)
                plan_dropout(planned, live=draws)
                listing = asdict(make_listing(planned, self._model.stack))
                self._journal.add(
                    "graph", {"name": name, "listing": listing, "draws": draws, **modes}
                )
        return save

    def add_settings(self) -> None:
        """Those that have been changed since this was made."""
        settings = self._settings().items()
        plain = ((k, v) for k, v in settings if isinstance(v, bool | int | float | str | None))
        self._journal.add("settings", {k: v for k, v in plain if v != self._defaults.get(k)})

    def _settings(self) -> dict[str, Any]:
        compilation = self._plan.compilation
        return configs.current_settings(*compilation.settings, *compilation.variant_settings)

    @contextmanager
    def _tolerating(self, what: str) -> Iterator[None]:
        """The run must go on to show its own failure, and another kind of script may do."""
        try:
            with operators.unobserved():
                yield
        except Exception as error:
            self._journal.add("unsaved", f"{what}: {type(error).__name__}: {error}")


def plain(value: Any) -> Any:
    """As `torch.load` takes it with `weights_only`."""
    if isinstance(value, Tensor):
        leaf = value.detach().requires_grad_(value.requires_grad)
        is_parameter = isinstance(value, torch.nn.Parameter)
        return torch.nn.Parameter(leaf, value.requires_grad) if is_parameter else leaf
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return value.node.hint
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return tuple(plain(item) for item in value)
    return value
