"""Image classifiers of the timm library."""

from __future__ import annotations

import importlib.util
import itertools
import warnings
from typing import Any

import torch
from torch import nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError, did_you_mean
from pytest_e2e_accuracy.suites import weights
from pytest_e2e_accuracy.suites.listed import shipped_names
from pytest_e2e_accuracy.suites.vision import count_image_activations
from pytest_e2e_accuracy.suites.workload import (
    Footprint,
    UnavailableModelError,
    UnknownModelError,
    Workload,
)

BATCH, TINY_BATCH = 8, 4
TINY_IMAGE = 128
TINY_CLASSES = 37
FEWEST_BLOCKS = 2
STOCHASTIC_DEPTH = 0.1


def validate(case: Case) -> None:
    if importlib.util.find_spec("timm") is None:
        raise InputError(
            "the suite timm_models needs timm: install a torchvision that matches your torch, "
            "then pip install 'pytest-e2e-accuracy[timm]'"
        )
    if case.attention:
        raise InputError("--e2e-attention applies only to transformers models")
    weights.require_room_for_pretrained(case)


def build(case: Case) -> Workload:
    model = _create(case, case.device, pretrained=case.pretrained)
    first, second = (torch.randn(_input_shape(model, case)) for _ in range(2))
    if not case.pretrained:
        weights.randomise(model, lambda: model(first.to(case.device)))
    return Workload(model, (first,), (second,))


def footprint(case: Case) -> Footprint:
    try:
        model = _create(case, "meta", pretrained=False)
    except RuntimeError:  # Older releases of timm compute some models' settings with tensors.
        model = _create(case, "cpu", pretrained=False)
    return Footprint(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        activations=count_image_activations(_input_shape(model, case), training=case.training),
    )


def warm_up() -> None:
    if importlib.util.find_spec("timm") is not None:
        importlib.import_module("timm")


def _create(case: Case, device: str, *, pretrained: bool) -> Any:
    validate(case)
    import timm

    _require_known(case.model, timm)
    settings: dict[str, Any] = {"num_classes": TINY_CLASSES} if case.size == "tiny" else {}
    with torch.device(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mapping deprecated model name")
        try:
            model = timm.create_model(
                case.model, pretrained, drop_path_rate=STOCHASTIC_DEPTH, **settings
            )
        except (TypeError, AssertionError) as error:  # Older releases refuse it by an assert.
            if isinstance(error, TypeError) and "drop_path_rate" not in str(error):
                raise
            model = timm.create_model(case.model, pretrained, **settings)
    if case.size != "full":
        _drop_repeated_blocks(model)
    return model


def _require_known(name: str, timm: Any) -> None:
    if timm.is_model(name):
        return
    if name in shipped_names("timm_models"):
        raise UnavailableModelError(f"timm {timm.__version__} has no {name}")
    hint = did_you_mean(name, timm.list_models())
    raise UnknownModelError(f"timm has no model called {name!r}{hint}")


def _input_shape(model: Any, case: Case) -> tuple[int, ...]:
    config = model.pretrained_cfg
    channels, *sides = config["input_size"]
    if case.size == "tiny" and not config.get("fixed_input_size"):
        _, *smallest = config.get("min_input_size") or (channels, 0, 0)
        sides = [max(side, TINY_IMAGE) for side in smallest]
    return (case.batch_size or (TINY_BATCH if case.size == "tiny" else BATCH), channels, *sides)


def _drop_repeated_blocks(module: nn.Module, name: str = "") -> None:
    """timm has no common setting for depth, so it is cut from the built model."""
    # Other containers hold parallel branches, or concatenate their blocks' outputs.
    is_chain = type(module).forward is nn.Sequential.forward
    if is_chain or (isinstance(module, nn.ModuleList) and "blocks" in name):
        for key in _repeats(module):
            delattr(module, key)
        if isinstance(module, nn.ModuleList):
            blocks = list(module.children())
            module._modules.clear()
            module.extend(blocks)
    for key, child in module.named_children():
        _drop_repeated_blocks(child, name if key.isdigit() else key)


def _repeats(stack: nn.Module) -> list[str]:
    """All but the last of each row of like blocks: it has the most stochastic depth."""
    blocks = dict(stack.named_children())
    rows = [list(row) for _, row in itertools.groupby(blocks, lambda key: _kind(blocks[key]))]
    repeats = [key for row in rows for key in row[:-1] if _can_go(blocks[key])]
    return repeats[max(0, FEWEST_BLOCKS - (len(blocks) - len(repeats))) :]


def _kind(block: nn.Module) -> tuple[Any, ...]:
    shapes = [(name, parameter.shape) for name, parameter in block.named_parameters()]
    strides = [layer.stride for layer in block.modules() if hasattr(layer, "stride")]
    return type(block), shapes, strides


def _can_go(block: nn.Module) -> bool:
    """Neither a single layer, nor one step in a ladder of downsampling convolutions."""
    layers = list(block.children())
    downsamples = any(isinstance(layer, nn.Conv2d) and max(layer.stride) > 1 for layer in layers)
    return bool(layers) and not (isinstance(block, nn.Sequential) and downsamples)
