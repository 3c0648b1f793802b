"""Checks that real models compute the right outputs and gradients under torch.compile."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_e2e_accuracy.api import assert_accurate, check, hand_over
    from pytest_e2e_accuracy.selection.suites import Suite
    from pytest_e2e_accuracy.suites.workload import Workload

__all__ = ["Suite", "Workload", "assert_accurate", "check", "hand_over"]
_HOMES = {"Suite": "selection.suites", "Workload": "suites.workload"}


def __getattr__(name: str) -> Any:
    # Only when asked for, since every pytest run imports this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
