"""The ways to run a case other than plain `torch.compile`: where each applies, and with which."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from pytest_e2e_accuracy.case import MODES, Case
from pytest_e2e_accuracy.extras import lack_of

NO_VARIANT = "none"
"""How options and rules spell plain `torch.compile`, whose `Case.variant` is empty."""
NO_BACKEND = "none"
RANKS_PER_SHARD = 2
"""Under `fsdp+tensor_parallel`, the ranks that take the place of each one of FSDP's."""
REACHES = ("variant", "stage", "repro", "module", "kernel")

Condition = Callable[[Case], str | None]
"""Returns what a case lacks, as the end of a sentence that begins with the variant's name."""


def _inductor(case: Case) -> str | None:
    return None if case.backend == "inductor" else "applies only to the inductor backend"


def _cuda(case: Case) -> str | None:
    return None if case.device.startswith("cuda") else "applies only to a cuda device"


def _accelerator(case: Case) -> str | None:
    return "needs a device to hold against the CPU" if case.device == "cpu" else None


def _tunable(case: Case) -> str | None:
    if case.device == "cpu" and case.training:
        return "applies on a CPU only to inference, since it needs frozen weights there"
    return None


def _flexible(case: Case) -> str | None:
    if case.device == "cpu" and case.training:
        return "applies on a CPU only to inference, since torch has no backward for it there"
    if case.attention not in ("", "flex_attention"):
        return f"would replace the attention that was asked for, {case.attention}"
    return None


@dataclass(frozen=True)
class Variant:
    transform: str
    """`module:function` in `checker.variants`."""
    mode: str = ""
    """The only one that it applies to."""
    conditions: tuple[Condition, ...] = ()
    triage: Literal["kernel", "module", "repro", "stage", "variant"] = "kernel"
    """How far triage can narrow down a failure that only this variant shows."""
    extends: str = ""
    """A simpler variant, which triage tries first."""
    acts_on: Literal["model", "compiler", "caller"] = "compiler"
    """A `caller` decides what is compiled, and who calls it. A case has one at most."""
    uses_backend: bool = True
    has_ranks: bool = False
    weights: float = 1
    activations: float = 1
    """This and `weights` multiply the estimate of its memory."""
    wrong_backends: tuple[str, ...] = ()
    """Those that fail under it by themselves, so that triage learns nothing from them."""
    extra: str = ""
    """The library that it needs."""
    is_in_source: bool = True
    """If not, the model's source lacks the layers that it brings, and cannot be a repro."""


def _on_ranks(transform: str, extends: str = "", mode: str = "training") -> Variant:
    # Each rank has weights and gradients, and buckets as large as the gradients.
    return Variant(transform, mode, (), "stage", extends, "caller", True, True, weights=1.5)


def _uncompiled(transform: str, mode: str, *conditions: Condition) -> Variant:
    return Variant(transform, mode, conditions, "variant", acts_on="caller", uses_backend=False)


def _quantised(name: str, mode: str = "inference") -> Variant:
    return Variant(f"quantised:{name}", mode, triage="stage", acts_on="model", extra="torchao")


VARIANTS = {
    "ddp": _on_ranks("data_parallel:ddp"),
    "ddp_static_graph": _on_ranks("data_parallel:ddp_static_graph", extends="ddp"),
    "fsdp": _on_ranks("data_parallel:fsdp"),
    "tensor_parallel": _on_ranks("tensor_parallel:tensor_parallel", mode=""),
    "eager_device": _uncompiled("eager_device:eager_device", "", _accelerator),
    "dynamic": Variant("dynamic:dynamic", activations=1.25),
    # Weights, gradients, two moments and a temporary, where a plain case has the first two.
    "optimizer": Variant("optimizer:optimizer", "training", triage="stage", weights=2.5),
    "lora": Variant(
        "lora:lora", acts_on="model", activations=1.5, extra="peft", is_in_source=False
    ),
    "flex_attention": Variant(
        "flex_attention:flex_attention", "", (_flexible,), acts_on="model", is_in_source=False
    ),
    "int8_weight_only": _quantised("int8_weight_only"),
    "int8_dynamic": _quantised("int8_dynamic"),
    "int4_weight_only": _quantised("int4_weight_only"),
    "float8_inference": _quantised("float8_inference"),
    "float8_training": _quantised("float8_training", "training"),
    "generate": Variant("generate:generate", "inference", triage="stage", acts_on="model"),
    "export": _uncompiled("exported:export", "inference"),
    "aot_inductor": Variant(
        "exported:aot_inductor", "inference", (_inductor,), "variant", "export", "caller"
    ),
    "freezing": Variant("inductor_modes:freezing", "inference", (_inductor,)),
    "max_autotune": Variant("inductor_modes:max_autotune", "", (_inductor, _tunable)),
    "cpp_wrapper": Variant("inductor_modes:cpp_wrapper", "", (_inductor,), "module"),
    "cudagraphs": Variant("inductor_modes:cudagraphs", "", (_cuda, _inductor), "module"),
    "channels_last": Variant("channels_last:channels_last", acts_on="model"),
    "checkpointing": Variant("checkpointing:checkpointing", "training", wrong_backends=("eager",)),
    "edges": Variant("edges:edges"),
    # The second process holds a context, and the first may still hold results.
    "warm_cache": Variant("warm_cache:warm_cache", "", (_inductor,), "repro", weights=1.5),
}
_ON_ONE_MESH = {"fsdp", "tensor_parallel"}
_ONE_NAME = "|".join(sorted(VARIANTS, key=len, reverse=True))
NAME_PATTERN = rf"(?:{_ONE_NAME})(?:\+(?:{_ONE_NAME}))*"
"""For finding a variant, or a combination, in a file's name or an id."""


def parts(variant: str) -> list[str]:
    return variant.split("+") if variant else []


def combined(names: Iterable[str]) -> str:
    """As ids spell it: in the order of the table, however it was typed."""
    return "+".join(sorted(set(names), key=list(VARIANTS).index))


def rows(variant: str) -> list[Variant]:
    """Saved results may name a variant that this version lacks."""
    return [VARIANTS[name] for name in parts(variant) if name in VARIANTS]


def backend_of(case: Case) -> str:
    """The one that the case really runs on, as rules and reports name it."""
    return case.backend if all(row.uses_backend for row in rows(case.variant)) else NO_BACKEND


def processes(case: Case) -> int:
    """Those that make its compiled run."""
    axes = sum(row.has_ranks for row in rows(case.variant))
    return case.ranks * (RANKS_PER_SHARD if axes > 1 else 1) if axes else 1


def reach(variant: str) -> str:
    """How far triage can narrow down a failure that only this combination shows."""
    return min((row.triage for row in rows(variant)), key=REACHES.index, default="kernel")


def simpler(variant: str) -> list[str]:
    """What a failure under it may also show under, simplest first."""
    choices = []
    for name, row in zip(parts(variant), rows(variant), strict=True):
        # Without a backend, it is no harder form of the plain case: each has its own faults.
        choices.append(dict.fromkeys(("", row.extends, name) if row.uses_backend else (name,)))
    found = (combined(filter(None, names)) for names in itertools.product(*choices))
    return sorted((each for each in found if each != variant), key=lambda each: len(parts(each)))


def conflict(variant: str) -> str | None:
    """Why its parts cannot go together, on any machine."""
    for one, other in itertools.permutations(parts(variant), 2):
        if reason := _clash(one, other):
            return f"{one} and {other} cannot be combined: {reason}"
    return None


def obstacle(case: Case) -> str | None:
    """Why the case's variant does not apply to it. The device must not be `auto`."""
    for name in parts(case.variant):
        row = VARIANTS[name]
        lack = next(filter(None, (condition(case) for condition in row.conditions)), None)
        if row.mode not in ("", case.mode):
            lack = f"applies only to {row.mode}"
        if lack:
            return f"{name} {lack}"
    return conflict(case.variant) or missing_extra(case.variant)


def missing_extra(variant: str) -> str | None:
    lacks = ((name, lack_of(VARIANTS[name].extra)) for name in parts(variant))
    return next((f"{name} {lack}" for name, lack in lacks if lack), None)


def _clash(name: str, other_name: str) -> str | None:
    one, other = VARIANTS[name], VARIANTS[other_name]
    if (one.mode, other.mode) == MODES:
        return "the first is for training, and the second for inference"
    if one.acts_on == other.acts_on == "caller" and {name, other_name} != _ON_ONE_MESH:
        return "each has its own way to run the model"
    if one.extra == other.extra == "torchao":
        return "each quantises the same weights"
    if one.extra == "torchao" and other.has_ranks:
        return "the ranks would not have the quantised weights"
    if name == "generate" and other.has_ranks:
        return "each has its own way to run the model"
    if one.triage == "variant" and other_name != "channels_last":
        return f"{name} does not go through torch.compile"
    if name == "optimizer" and other.has_ranks:
        return "the optimizer's step would not run on the ranks"
    if name in ("edges", "warm_cache") and (other.has_ranks or other_name == "cudagraphs"):
        return "each has its own order of calls"
    if name == "warm_cache" and (other_name == "optimizer" or other.acts_on == "model"):
        return "the second process would not run it"
    if (name, other_name) == ("optimizer", "cudagraphs"):
        return "the optimizer counts its steps on the host, which a CUDA graph cannot"
    return None
