"""Says which submodule an eager operator runs for, in forward and in backward."""

from __future__ import annotations

from bisect import bisect_right
from functools import partial

from torch import nn

from pytest_e2e_accuracy.torch_compat import operators


class Places:
    """Autograd numbers its nodes as it makes them, so each stretch of numbers has one module."""

    def __init__(self, model: nn.Module) -> None:
        self._stack = [""]
        self._starts, self._owners = [0], [""]
        for path, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, path), prepend=True)
            module.register_forward_hook(self._leave, always_call=True)

    def now(self) -> tuple[str, str]:
        """The submodule's path, and the direction."""
        number = operators.running_autograd_node()
        if number is None:
            return self._stack[-1], "forward"
        owner = self._owners[bisect_right(self._starts, number) - 1]
        return self._stack[-1] or owner, "backward"  # Checkpointing runs modules in backward.

    def _enter(self, path: str, *_: object) -> None:
        self._stack.append(path)
        self._mark()

    def _leave(self, *_: object) -> None:
        self._stack.pop()
        self._mark()

    def _mark(self) -> None:
        if operators.running_autograd_node() is None:
            self._starts.append(operators.next_autograd_node())
            self._owners.append(self._stack[-1])
