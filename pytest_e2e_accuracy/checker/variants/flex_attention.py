"""Attention through `flex_attention`: the model's own, transformers', or in place of SDPA."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan
from pytest_e2e_accuracy.checker.variants.sdpa_as_flex import SdpaHeads, use_flex_for_sdpa
from pytest_e2e_accuracy.torch_compat import dynamo, operators

_LEAST_HEAD_ON_A_CARD = 16
"""Inductor's Triton template refuses smaller ones."""


def flex_attention(plan: Plan) -> Plan:
    if any(map(_can_switch, plan.module.modules())):
        had_dropout = plan.calls[0].training and _attention_rates(plan.module)
        plan = plan.altered(_switched)
        if had_dropout:
            plan = plan.with_notes("Attention layers have no dropout: flex attention has none.")
    if not (heads := _head_sizes(plan, _FlexHeads())):
        if not (heads := _head_sizes(plan, SdpaHeads())):
            raise NotApplicableError(
                "the model has no flex attention, and calls no scaled_dot_product_attention"
            )
        plan = plan.compiled(edits=(*plan.compilation.edits, use_flex_for_sdpa)).with_notes(
            "Flex attention stands in for scaled_dot_product_attention, in the compiled run only."
        )
    if plan.device.type != "cpu" and min(heads) < _LEAST_HEAD_ON_A_CARD:
        least = _LEAST_HEAD_ON_A_CARD
        raise NotApplicableError(f"a card needs heads of size {least} or more, not {min(heads)}")
    return plan.with_effect("flex_attention", partial(_effect, len(heads)))


def _effect(calls: int, compiled: CompiledRun) -> str:
    graphs = compiled.graphs_by_call[0]
    if not (count := sum(graph.operators[dynamo.FLEX_ATTENTION] for graph in graphs)):
        raise NoEffectError("no compiled graph has flex attention")
    return f"Flex attention operators in compiled graphs: {count}, for the model's {calls} calls."


def _head_sizes(plan: Plan, watcher: _FlexHeads | SdpaHeads) -> list[int]:
    """One for each call of attention."""
    try:
        plan.instance().run(replace(plan.calls[0], input_gradients=False), watcher)
    except ValueError as error:
        if "with flex attention" not in str(error):  # As transformers refuses sinks on a CPU.
            raise
        raise NotApplicableError(str(error)) from error
    return watcher.sizes


class _FlexHeads(operators.OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    @runs_their_code
    def call_higher_order(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if operator.__name__ == dynamo.FLEX_ATTENTION:
            self.sizes.append(min(tensor.size(-1) for tensor in args[:3]))
        return operator(*args, **kwargs)


def _can_switch(module: nn.Module) -> bool:
    """Its parts may share its config, and so all must support it."""
    models = [part for part in module.modules() if isinstance(part, PreTrainedModel)]
    return module in models and all(model._supports_flex_attn for model in models)


@runs_their_code
def _switched(module: nn.Module) -> nn.Module:
    model: Any
    for model in filter(_can_switch, module.modules()):
        model.set_attn_implementation("flex_attention")
    for owner, name in _attention_rates(module):
        setattr(owner, name, 0.0)
    return module


def _attention_rates(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Where the attention layers of transformers keep their rates of dropout."""
    rates: list[tuple[nn.Module, str]] = []
    models = filter(_can_switch, module.modules())
    for layer in {part for model in models for part in model.modules()}:
        if "Attention" in type(layer).__name__:
            rates += [(layer, name) for name in vars(layer) if "drop" in name]
            rates += [(child, "p") for child in layer.children() if isinstance(child, nn.Dropout)]
    return [place for place in rates if isinstance(rate := getattr(*place), float) and rate]
