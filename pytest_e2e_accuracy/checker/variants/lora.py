"""Low-rank adapters through peft, in all runs. None is zero, so none can be dropped unseen."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.model.callables import CallableModule
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan
from pytest_e2e_accuracy.checker.variants.blocks import called_modules
from pytest_e2e_accuracy.checker.variants.compiled_layers import compiled_layers, counting_layers
from pytest_e2e_accuracy.torch_compat import operators

# The scale is 2, so that a backend which drops it is wrong.
_SETTINGS = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.1}
_SHARE = 1 / 4
"""An adapter's size beside its layer's weight: far above rounding, and too small to add up."""
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def lora(plan: Plan) -> Plan:
    has_own = bool(_adapters(plan.module))
    targets = [] if has_own else _targets(plan)
    if not (has_own or targets):
        raise NotApplicableError("the model calls no linear layer or convolution to adapt")
    plan = plan.altered(partial(_adapted, targets, plan.calls[0].seed))
    if has_own:
        plan = plan.with_notes("The model keeps its own adapters. Those that were zero are random.")
    effect = partial(_effect, len(_adapters(plan.module)))
    return counting_layers(plan, "adapters", _adapters).with_effect("lora", effect)


def _effect(adapters: int, compiled: CompiledRun) -> str:
    if not (count := compiled_layers(compiled, "adapters")):
        raise NoEffectError("no adapter's weights reached a compiled graph")
    return f"Adapters that ran compiled: {count} of {adapters}."


def _adapters(module: nn.Module) -> list[nn.Module]:
    """For each adapted layer, what holds its second factors."""
    return [layer.lora_B or layer.lora_embedding_B for layer in _adapted_layers(module)]


def _adapted_layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, LoraLayer)]


def _targets(plan: Plan) -> list[str]:
    """As peft's `all-linear`, with convolutions, and without layers whose weight is only read."""
    model, called = called_modules(plan)
    heads = (getattr(part, "get_output_embeddings", lambda: None)() for part in model.modules())
    # A function would go on calling the layer that its variable holds.
    spared = {*heads, *(model.children() if isinstance(model, CallableModule) else ())}
    return [
        path
        for path, layer in model.named_modules()
        if layer in called and layer not in spared and _is_adaptable(layer)
    ]


def _is_adaptable(layer: Any) -> bool:
    """A subclass's own `forward` may take and return anything."""
    kinds = (nn.Linear, Conv1D, *_CONVOLUTIONS)
    is_plain = any(type(layer).forward is kind.forward for kind in kinds)
    return is_plain and getattr(layer, "groups", 1) == 1


@torch.no_grad()
def _adapted(targets: Sequence[str], seed: int, module: nn.Module) -> nn.Module:
    torch.manual_seed(seed)
    module = _injected(module, targets) if targets else module
    for layer in _adapted_layers(module):
        for name, *factors in _factors(layer):
            for factor, other in (factors, factors[::-1]):
                if not factor.any():
                    size = _SHARE * _size(next(layer.get_base_layer().parameters()))
                    _fill(factor, other, layer.r[name], size / (layer.scaling[name] or 1))
    return module


@runs_their_code
def _injected(module: nn.Module, targets: Sequence[str]) -> nn.Module:
    # peft cannot replace the root, and takes a name for the end of any longer one.
    holder = nn.ModuleDict({"adapted": module})
    paths = [f"adapted.{path}".rstrip(".") for path in targets]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # It puts the setting right itself.
        inject_adapter_in_model(LoraConfig(target_modules=paths, **_SETTINGS), holder)
    for layer in _adapted_layers(holder):
        base = layer.get_base_layer()
        layer.train(base.training)
        for name in getattr(base, "__constants__", ()):  # A model may read a stride, say.
            if not hasattr(layer, name):
                setattr(layer, name, getattr(base, name))
    return holder["adapted"]


def _factors(layer: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    for name in layer.lora_A:
        yield name, layer.lora_A[name].weight, layer.lora_B[name].weight
    for name in layer.lora_embedding_A:
        yield name, layer.lora_embedding_A[name], layer.lora_embedding_B[name]


def _size(weight: Tensor) -> float:
    """Its norm. One that is zero or quantised counts as a layer that keeps its input's scale."""
    is_plain = weight.is_floating_point() and not operators.wraps_tensors(weight)
    return float((weight.float().norm() if is_plain else 0) or len(weight) ** 0.5)


def _fill(factor: Tensor, other: Tensor, rank: int, size: float) -> None:
    """So that the product of the two has about that norm. The old memory is another plan's."""
    spread = size / (float(other.float().norm()) or 1) / (factor.numel() / rank) ** 0.5
    factor.data = (torch.randn(factor.shape) * spread).to(factor.dtype)
