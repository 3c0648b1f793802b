"""Shadows with the only rounding that a right graph may have in it for good."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.proof.shadows import Shadows
from pytest_e2e_accuracy.checker.proof.wide import Wide
from pytest_e2e_accuracy.torch_compat import operators


class FoldedShadows(Shadows):
    """A compiler may fold a uniform constant in its own dtype. These do so with all of them."""

    def __init__(self, wide: Wide, weights: Iterable[Tensor]) -> None:
        super().__init__(wide, weights)
        self._constants = WeakIdKeyDictionary()

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sources = [each for each in operators.leaves((args, kwargs)) if isinstance(each, Tensor)]
        name = operators.operator_name(operator)
        takes_values = not (name.endswith("_like") or name.startswith(("new_", "lift_fresh")))
        is_constant = not takes_values or all(map(self._is_constant, sources))
        result = super().call(operator, args, kwargs)
        if self.gap or not isinstance(result, Tensor) or result.layout != torch.strided:
            return result
        if is_constant and result.numel() and (result == result.flatten()[0]).all():
            self._constants[result.untyped_storage()] = True
            self.attach(result, result.clone())
        elif not operator.is_view:
            self._constants[result.untyped_storage()] = False
        return result

    def _is_constant(self, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided:
            return False
        # TorchScript makes tensors of numbers with no operator that we could see.
        is_a_number = tensor.ndim == 0 and not tensor.requires_grad
        return bool(self._constants.get(tensor.untyped_storage(), is_a_number))
