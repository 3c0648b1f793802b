"""The parts of the compiler that can be turned off, each as Python that a user can paste."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_e2e_accuracy.checker.compile.arguments import compilation_of, is_setting
from pytest_e2e_accuracy.torch_compat import configs, scripts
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
        f"{configs.DYNAMO}.specialize_float=True",
        f"{configs.DYNAMO}.automatic_dynamic_shapes=False",
    ),
    "aot_autograd": (
        f"{configs.FUNCTORCH}.cse=False",
        f"{configs.FUNCTORCH}.view_replay_for_aliased_outputs=False",
        f"{configs.FUNCTORCH}.recompute_views=True",
    ),
}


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
        return Trial(prelude=scripts.render(f"skip_{kind}", names=list(chosen)).strip())

    return Switches(kind, list(dict.fromkeys(names)), turn_off)


def users_options(options: Sequence[str]) -> Switches:
    """Each of the user's own settings, back at its default."""
    keys = [option.partition("=")[0].strip() for option in options if is_setting(option)]
    defaults = configs.current_settings(*keys)
    return _options([f"{key}={defaults[configs.full_name(key)]}" for key in keys])


def code_generation(device: str) -> Switches:
    return _options([*(_CPP if device == "cpu" else _TRITON), *_CODE_GENERATION])


def early_options(stage: str) -> Switches:
    return _options(_EARLY_OPTIONS.get(stage, ()))


def exclusion(path: str) -> Trial:
    lines = (
        "import torch",
        f"layer = model.get_submodule({path!r})",
        "layer.forward = torch.compiler.disable(layer.forward)",
    )
    return Trial(prelude="\n".join(lines))


def _options(options: Sequence[str]) -> Switches:
    """Those that this torch has."""
    keys = [configs.full_name(option.partition("=")[0]) for option in options]
    known = configs.current_settings(*keys)
    present = [option for option, key in zip(options, keys, strict=True) if key in known]
    return Switches("option", present, _set_options)


def _set_options(options: Sequence[str]) -> Trial:
    prelude = scripts.render("settings", settings=compilation_of("inductor", options).settings)
    # As options too, or the check's own settings would win.
    return Trial(options=tuple(map(configs.full_name, options)), prelude=prelude.strip())
