"""The check for a script, a notebook or a test of one's own."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from pytest_e2e_accuracy.case import KNOWN_DTYPES, MODES, Case
from pytest_e2e_accuracy.errors import InputError, did_you_mean
from pytest_e2e_accuracy.reports.notebook import as_html
from pytest_e2e_accuracy.reports.text import describe_attempt
from pytest_e2e_accuracy.result import Attempt, Finding, Place, Status
from pytest_e2e_accuracy.selection.matrix import choose, parse_variant
from pytest_e2e_accuracy.variants import conflict, missing_extra


@dataclass(frozen=True, repr=False)
class CheckResult:
    """True only if the check passed. It prints as a failure's table."""

    case: Case
    attempt: Attempt

    @property
    def status(self) -> Status:
        """A string, such as `pass` or `fail_accuracy`."""
        return self.attempt.status

    @property
    def failing_keys(self) -> list[str]:
        """Worst first. A failure may have none: see `places`."""
        return self.attempt.failing_keys

    @property
    def places(self) -> tuple[Place, ...]:
        """The graphs and kernels that are wrong, as they ran. With one, there may be no key."""
        return self.attempt.places

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The figures of every output, gradient and buffer."""
        return self.attempt.findings

    def __bool__(self) -> bool:
        return self.status is Status.PASS

    def __repr__(self) -> str:
        return describe_attempt(self.case, self.attempt)

    def _repr_html_(self) -> str:
        return as_html(self.case, self.attempt)


def check(
    model: Any,
    inputs: Any = None,
    *,
    dtype: Any = None,
    mode: str | None = None,
    device: Any = "auto",
    backend: str | Callable[..., Any] | None = None,
    variant: str = "",
    compile: Mapping[str, Any] | None = None,
    seed: int = 0,
    tolerance: float = 1.0,
    end_to_end_only: bool = False,
    **settings: Any,
) -> CheckResult:
    """Run `model` compiled, eagerly and in float64, and judge each output and gradient.

    `model` is a module, a function, a bound method, one of these already compiled, or a
    `Workload`. It is copied, and never changed. `inputs` is a tuple, a dict or one tensor.
    `dtype` and `mode` (`training` or `inference`) are by default the model's own. A float32
    model gets `tf32` if your matmul precision allows that and the device has it.
    `backend` is a name or a callable. `compile` has `torch.compile`'s other arguments.
    `variant` is a name, or several joined by `+`. `tolerance` multiplies every bound.
    `end_to_end_only` leaves out the checks of the graphs and of the kernels.
    `settings` are the pytest options `options`, `min_compiled`, `ranks`, `reference_device` and
    `imports`.

    Arguments that no model could run with raise `InputError`. All else is in the result's status.
    """
    # By name, because pytest's own processes import this module, and must not import torch.
    in_hand = pkgutil.resolve_name("pytest_e2e_accuracy.checker.in_hand:InHand")
    subject = in_hand.of(model, inputs, backend, compile)
    names = {each.name for each in fields(Case)} - {"suite", "model", "size"}
    for name in settings.keys() - names:
        hint = did_you_mean(name, names, 0.6) or ": torch.compile's own go in compile={...}"
        raise InputError(f"check takes no {name!r}{hint}")
    if reason := conflict(variant := parse_variant(variant or "")) or missing_extra(variant):
        raise InputError(reason)
    if not (isinstance(tolerance, int | float) and 0 < tolerance < float("inf")):
        raise InputError(f"the tolerance must be a number above 0, not {tolerance!r}")
    if not (isinstance(share := settings.get("min_compiled", 0), int | float) and 0 <= share <= 1):
        raise InputError(f"min_compiled must be a share from 0 to 1, not {share!r}")
    if not isinstance(seed, int):
        raise InputError(f"the seed must be a whole number, not {seed!r}")
    if not isinstance(end_to_end_only, bool):
        raise InputError(f"end_to_end_only must be True or False, not {end_to_end_only!r}")
    if not (isinstance(ranks := settings.get("ranks", 2), int) and ranks >= 2):
        raise InputError(f"ranks must be a whole number, 2 or more, not {ranks!r}")
    for name in {"options", "imports"} & settings.keys():
        settings[name] = _strings(name, settings[name])
    settings["reference_device"] = str(settings.get("reference_device") or "auto")
    case = Case(
        suite="check",
        model=subject.name,
        size="full",
        dtype=choose("dtype", str(dtype or subject.dtype).removeprefix("torch."), KNOWN_DTYPES),
        mode=choose("mode", mode or subject.mode, MODES),
        device=str(device),
        variant=variant,
        seed=seed,
        tolerance=tolerance,
        end_to_end_only=end_to_end_only,
        **settings,
    )
    return CheckResult(*subject.check(case, follows_tf32=not dtype))


def _strings(name: str, given: Any) -> tuple[str, ...]:
    if isinstance(given, Iterable) and not isinstance(given, Mapping):
        strings = (given,) if isinstance(given, str) else tuple(given)
        if all(isinstance(each, str) for each in strings):
            return strings
    raise InputError(f"{name} must be a string or a list of strings, not {given!r}")


def assert_accurate(model: Any, inputs: Any = None, **arguments: Any) -> CheckResult:
    """As `check`, but anything other than a pass raises `AssertionError`, a skip too."""
    __tracebackhide__ = True
    if not (result := check(model, inputs, **arguments)):
        raise AssertionError(str(result))
    return result


def hand_over(graph: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a backend: lets the check judge its final graph of ATen operators, in float64.

    Call it for the forward and the backward graph, and use what it returns in place of `compiled`.
    Outside a check, that is `compiled` itself.
    """
    take = pkgutil.resolve_name("pytest_e2e_accuracy.checker.proof.runnable:hand_over")
    in_its_place: Callable[..., Any] = take(graph, compiled)
    return in_its_place
