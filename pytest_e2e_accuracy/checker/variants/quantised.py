"""A model's linear layers, quantised by torchao in all three runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao import float8, quantization
from torchao.float8.inference import Float8MMConfig
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.model.copying import copy_module
from pytest_e2e_accuracy.checker.model.quantised import is_quantised
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan
from pytest_e2e_accuracy.checker.verdict.judge import main_output
from pytest_e2e_accuracy.torch_compat.operators import SCALED_PRODUCT

_FLOAT8_MULTIPLE, _INT8_MULTIPLE = 16, 8
_INT4_GROUP, _SMALLEST_INT4_GROUP = 32, 4
Convert = Callable[[nn.Module, set[nn.Linear]], None]


def int8_weight_only(plan: Plan) -> Plan:
    config = quantization.Int8WeightOnlyConfig(set_inductor_config=False)
    return _quantised(plan, "int8_weight_only", partial(_quantise, lambda layer: config))


def int8_dynamic(plan: Plan) -> Plan:
    config = quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    convert = partial(_quantise, lambda layer: config)
    return _quantised(plan, "int8_dynamic", convert, _for_a_card(plan, _INT8_MULTIPLE))


def int4_weight_only(plan: Plan) -> Plan:
    """Unpacked, which is the one form that every device has."""

    def config(layer: nn.Linear) -> Any:
        group = quantization.PerGroup(math.gcd(layer.in_features, _INT4_GROUP))
        return quantization.IntxWeightOnlyConfig(
            torch.int4,  # type: ignore[attr-defined]
            granularity=group,
            mapping_type=quantization.MappingType.ASYMMETRIC,
        )

    convert = partial(_quantise, config)
    return _quantised(plan, "int4_weight_only", convert, (1, _SMALLEST_INT4_GROUP))


def float8_inference(plan: Plan) -> Plan:
    _require_float8_products(plan.device)
    convert = partial(_store_in_float8, autocasts=plan.precision.autocast is not None)
    return _quantised(plan, "float8_inference", convert, _for_a_card(plan, _FLOAT8_MULTIPLE))


def float8_training(plan: Plan) -> Plan:
    _require_float8_products(plan.device)
    return _quantised(
        plan, "float8_training", _swap_for_float8, _for_a_card(plan, _FLOAT8_MULTIPLE)
    )


def _for_a_card(plan: Plan, multiple: int) -> tuple[int, int]:
    """Its products refuse other widths. A CPU's take any."""
    return (1, 1) if plan.device.type == "cpu" else (multiple, multiple)


def _require_float8_products(device: torch.device) -> None:
    matrix = torch.ones(_FLOAT8_MULTIPLE, _FLOAT8_MULTIPLE).to(torch.float8_e4m3fn).to(device)
    scale = torch.ones((), device=device)
    try:
        SCALED_PRODUCT(matrix, matrix.T, scale, scale, out_dtype=torch.bfloat16)
    except RuntimeError as error:
        if is_trouble(error):
            raise
        raise NotApplicableError(f"{device} has no float8 products: {error}") from error


@runs_their_code
def _store_in_float8(module: nn.Module, layers: set[nn.Linear], autocasts: bool) -> None:
    """As torchao's config for dynamic float8 does, which refuses a machine without a card."""
    whole, products = quantization.PerTensor(), Float8MMConfig(use_fast_accum=True)
    for layer in layers:
        weight = quantization.Float8Tensor.from_hp(
            layer.weight.detach(),
            granularity=whole,
            mm_config=products,
            act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=whole, mm_config=products),
        )
        layer.weight = nn.Parameter(weight, requires_grad=False)
        if autocasts and layer.bias is not None:
            layer.register_forward_pre_hook(_like_the_bias)


def _like_the_bias(layer: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """torchao ignores autocast, and a card refuses a float32 bias for a half-precision product."""
    return tuple(value.to(layer.bias.dtype) for value in args)


@runs_their_code
def _quantise(
    config: Callable[[nn.Linear], Any], module: nn.Module, layers: set[nn.Linear]
) -> None:
    for layer in layers:
        quantization.quantize_(layer, config(layer))


@runs_their_code
def _swap_for_float8(module: nn.Module, layers: set[nn.Linear]) -> None:
    float8.convert_to_float8_training(
        module,
        module_filter_fn=lambda layer, name: layer in layers,
        config=float8.Float8LinearConfig(pad_inner_dim=True),  # Backward sums over the tokens.
    )


def _quantised(plan: Plan, name: str, convert: Convert, multiple: tuple[int, int] = (1, 1)) -> Plan:
    module = copy_module(plan.module, CPU, None)
    parts = (part for path, part in module.named_modules() if path and ".lora_" not in path)
    linear = [part for part in parts if type(part) is nn.Linear]
    layers = {
        layer
        for layer in linear
        if not is_quantised(layer.weight)
        and not any(size % step for size, step in zip(layer.weight.shape, multiple, strict=True))
    }
    if not layers:
        sizes = f" whose sizes are multiples of {multiple}" if linear else ""
        raise NotApplicableError(f"the model holds no plain nn.Linear{sizes}")
    key, before = _main_result(plan)
    convert(module, layers)
    plan = replace(plan, module=module)
    change = torch.dist(_main_result(plan)[1], before) / before.norm()
    return plan.with_effect(name, _effect).with_notes(
        f"Linear layers that were quantised: {len(layers)} of {len(linear)}.",
        key and f"Quantisation itself moves {key} by {change:.2%}, which is not judged.",
    )


def _main_result(plan: Plan) -> tuple[str, Tensor]:
    observation = plan.instance().run(replace(plan.calls[0], input_gradients=False))
    key = main_output(observation) or ""
    value = observation[key].value.cpu().double() if key else torch.zeros(0)
    return key, value.nan_to_num(0, 0, 0)


def _effect(compiled: CompiledRun) -> str:
    if not compiled.plan.compilation.uses_dynamo:
        return "The quantised model was run."
    if not (count := sum(graph.quantised for graph in compiled.graphs_by_call[0])):
        raise NoEffectError("no compiled graph has a quantised operator")
    return f"Quantised operators in compiled graphs: {count}."
