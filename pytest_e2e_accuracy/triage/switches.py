"""The parts of the compiler that can be turned off, each as Python that a user can paste."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.torch_compat import configs
from pytest_e2e_accuracy.torch_compat.configs import inductor_settings
from pytest_e2e_accuracy.triage.experiment import Trial

_CODE_GENERATION = (
    "inplace_buffers=False",
    "allow_buffer_reuse=False",
    "layout_optimization=False",
    "comprehensive_padding=False",
    "split_reductions=False",
    "loop_ordering_after_fusion=False",
    "max_fusion_size=1",
)
_CPP = ("cpp.simdlen=1", "cpp.threads=1")
_TRITON = ("triton.persistent_reductions=False", "triton.mix_order_reduction=False")
_EARLY_OPTIONS = {
    "dynamo": (
        "_dynamo.config.specialize_float = True",
        "_dynamo.config.automatic_dynamic_shapes = False",
    ),
    "aot_autograd": (
        "_functorch.config.cse = False",
        "_functorch.config.view_replay_for_aliased_outputs = False",
        "_functorch.config.recompute_views = True",
    ),
}
_SKIP_PATTERNS = """\
import inspect
from torch._inductor import pattern_matcher
for entry in pattern_matcher.PatternEntry.__subclasses__():
    def apply(self, *args, original=entry.apply):
        rule = getattr(self, "handler", None) or inspect.getclosurevars(self.extra_check).nonlocals.get("search_fn")
        if getattr(rule, "__name__", None) not in {names}:
            original(self, *args)
    entry.apply = apply"""  # noqa: E501
_SKIP_DECOMPOSITIONS = """\
import torch
from torch._inductor import decomposition, lowering
for op in [{operators}]:
    decomposition.decompositions.pop(op, None)
    decomposition.fast_random_decomps.cache_clear()
    if op not in lowering.lowerings:
        lowering.make_fallback(op, warn=False, override_decomp=True)"""
_SKIP_LOWERINGS = """\
import torch
from torch._inductor import lowering
for op in [{operators}]:
    getattr(lowering, "user_lowerings", {{}}).pop(op, None)
    lowering.make_fallback(op, warn=False, override_decomp=True)"""


@dataclass(frozen=True)
class Switches:
    """Several of one kind, which can be turned off in any combination."""

    kind: str
    names: Sequence[str]
    turn_off: Callable[[Sequence[str]], Trial]


def transformations(kind: str, names: Sequence[str]) -> Switches:
    """`kind` is `pattern`, `pass`, `decomposition` or `lowering`."""

    def turn_off(chosen: Sequence[str]) -> Trial:
        if kind == "pass":
            return _set_options([f"disabled_passes={','.join(chosen)}"])
        if kind == "pattern":
            return Trial(prelude=_SKIP_PATTERNS.format(names=list(chosen)))
        code = _SKIP_DECOMPOSITIONS if kind == "decomposition" else _SKIP_LOWERINGS
        return Trial(prelude=code.format(operators=", ".join(f"torch.ops.{n}" for n in chosen)))

    return Switches(kind, list(dict.fromkeys(names)), turn_off)


def users_options(options: Sequence[str]) -> Switches:
    """Each of the user's own settings, back at its default."""
    defaults = inductor_settings()
    keys = (option.partition("=")[0].strip() for option in options)
    return Switches("option", [f"{k}={defaults[k]}" for k in keys if k in defaults], _set_options)


def code_generation(device: str) -> Switches:
    options, known = (
        [*(_CPP if device == "cpu" else _TRITON), *_CODE_GENERATION],
        inductor_settings(),
    )
    return Switches("option", [o for o in options if o.partition("=")[0] in known], _set_options)


def early_options(stage: str) -> Switches:
    def turn_off(chosen: Sequence[str]) -> Trial:
        imports = dict.fromkeys(f"import torch.{line.partition('.')[0]}.config" for line in chosen)
        return Trial(prelude="\n".join([*imports, *(f"torch.{line}" for line in chosen)]))

    lines = _EARLY_OPTIONS.get(stage, ())
    known = [line for line in lines if configs.has_setting(line.partition(" ")[0])]
    return Switches("option", known, turn_off)


def exclusion(path: str) -> Trial:
    lines = (
        "import torch",
        f"layer = model.get_submodule({path!r})",
        "layer.forward = torch.compiler.disable(layer.forward)",
    )
    return Trial(prelude="\n".join(lines))


def _set_options(options: Sequence[str]) -> Trial:
    settings = backends.parse_options(options)
    lines = [f"torch._inductor.config.{key} = {value!r}" for key, value in settings.items()]
    # As options too, or the check's own settings would win.
    return Trial(
        options=tuple(options), prelude="\n".join(["import torch._inductor.config", *lines])
    )
