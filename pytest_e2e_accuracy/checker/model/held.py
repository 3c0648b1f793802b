"""What a caller still holds of earlier calls, which later ones must leave alone."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from pytest_e2e_accuracy.checker.model.tensors import unchanged
from pytest_e2e_accuracy.checker.model.traits import storage_address


class Held:
    def __init__(self) -> None:
        self._calls: list[dict[str, tuple[Tensor, Tensor]]] = []
        self._newest: dict[str, Tensor] = {}

    def take(self, tensors: Mapping[str, Tensor]) -> None:
        self._newest = {key: t.detach() for key, t in tensors.items() if storage_address(t)}

    def remember(self, copies: Mapping[str, Tensor]) -> None:
        """The values of what was last taken. `copies` are those that are on the host already."""
        self._calls.append(
            {
                key: (live, copies[key] if key in copies else live.to("cpu", copy=True))
                for key, live in self._newest.items()
            }
        )

    def overwritten(self) -> dict[str, int]:
        """By key, the first call, from 1, whose tensor has changed since."""
        found: dict[str, int] = {}
        for number, tensors in enumerate(self._calls[:-1], start=1):
            for key, (live, copy) in tensors.items():
                if key not in found and not unchanged(live, copy):
                    found[key] = number
        return found
