"""Finds the layers that people checkpoint or shard: the members of a model's outermost lists."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from pytest_e2e_accuracy.checker.plan import Plan


def find_blocks(plan: Plan) -> list[str]:
    """The paths of those that are called and have weights, none of which they share."""
    model, called = called_modules(plan)
    owners = _owners(model)
    for candidates in (_list_members(model), model.named_children()):
        blocks = [
            path
            for path, module in candidates
            if module in called
            and (own := _owners(module))
            and all(owners[parameter] == count for parameter, count in own.items())
        ]
        if blocks:
            return blocks
    return []


def called_modules(plan: Plan) -> tuple[nn.Module, set[nn.Module]]:
    """A copy of the model, and those of its modules that run in the first call."""
    instance, called = plan.instance(), set[nn.Module]()
    for submodule in instance.module.modules():
        submodule.register_forward_pre_hook(lambda module, args: called.add(module))
    instance.run(replace(plan.calls[0], input_gradients=False))
    return instance.module, called


def _list_members(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        if is_member and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name, child
        else:
            yield from _list_members(child, f"{prefix}{name}.")


def _owners(module: nn.Module) -> Counter[int]:
    """By each parameter's id, the submodules that hold it."""
    return Counter(id(p) for part in module.modules() for p in part.parameters(recurse=False))
