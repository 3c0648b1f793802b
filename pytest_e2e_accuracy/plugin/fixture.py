"""The `e2e_accuracy` fixture: the same check, on a module in the user's own test."""

from __future__ import annotations

import importlib
from dataclasses import replace
from typing import Any

import pytest

from pytest_e2e_accuracy.case import DTYPES
from pytest_e2e_accuracy.plugin.options.run_spec import case_of
from pytest_e2e_accuracy.plugin.options.table import read_settings
from pytest_e2e_accuracy.reports.text import describe_attempt
from pytest_e2e_accuracy.result import Attempt, Status
from pytest_e2e_accuracy.selection.matrix import expand, parse_dtypes, parse_modes, parse_variants
from pytest_e2e_accuracy.variants import NO_VARIANT


class AccuracyCheck:
    def __init__(self, config: pytest.Config) -> None:
        self._settings = read_settings(config)

    def __call__(
        self,
        module: Any,
        inputs: Any,
        *,
        dtype: str = "",
        mode: str = "",
        variant: str = "",
        **settings: Any,
    ) -> list[Attempt]:
        """Check `module` on `inputs`, a tuple or a dict, and return each check's figures.

        `dtype` and `mode` come from the arguments, else the options, else the module.
        A `variant` that does not apply is left out, and the test is skipped if none does.
        `settings` are other fields of `Case`, such as `backend` or `device`.
        """
        __tracebackhide__ = True
        # By name, because nothing else may bring torch into this process.
        entry = importlib.import_module("pytest_e2e_accuracy.checker.attempt")
        devices = importlib.import_module("pytest_e2e_accuracy.checker.hardware.devices")
        backends = importlib.import_module("pytest_e2e_accuracy.checker.compile.backends")
        dtypes = parse_dtypes(dtype or self._settings.dtypes or _dtype_of(module))
        own_mode = "training" if module.training else "inference"
        modes = parse_modes(mode or self._settings.modes or own_mode)
        variants = parse_variants(variant or self._settings.variants or NO_VARIANT)
        name = type(module).__name__
        template = case_of(self._settings, suite="fixture", model=name, size="full", **settings)
        backends.import_modules(template.imports)  # It may bring the device.
        device = str(devices.resolve_device(template.device))

        attempts, failures = [], []
        for case in expand(replace(template, device=device), [name], dtypes, modes, variants):
            attempt = entry.check_module(module, inputs, case)
            attempts.append(attempt)
            if attempt.status not in (Status.PASS, Status.SKIPPED):
                failures.append(describe_attempt(case, attempt))
        if failures:
            pytest.fail("\n\n".join(failures), pytrace=False)
        if all(attempt.status is Status.SKIPPED for attempt in attempts):
            pytest.skip(attempts[0].message)
        return attempts


def _dtype_of(module: Any) -> str:
    names = (str(parameter.dtype).removeprefix("torch.") for parameter in module.parameters())
    return next((name for name in names if name in DTYPES), DTYPES[0])
