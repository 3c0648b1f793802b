"""The axes of the matrix, and the cases that they span."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytest_e2e_accuracy.case import DTYPES, MODES, OTHER_DTYPES, Case
from pytest_e2e_accuracy.errors import InputError, did_you_mean
from pytest_e2e_accuracy.variants import NO_VARIANT, VARIANTS, combined, conflict, missing_extra

# Other tools' names, for which spelling alone would suggest the wrong one of ours.
_USUAL_MEANING = {
    "fp32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "amp": "amp_fp16",
    "amp_bfloat16": "amp_bf16",
    "amp_float16": "amp_fp16",
    "eval": "inference",
}
_MOST_NAMES_LISTED = 20


def choose(kind: str, text: str, valid: Iterable[str]) -> str:
    """The valid name that `text` spells in any letter case, or an error with the nearest one."""
    names = list(valid)
    for name in names:
        if name.casefold() == text.strip().casefold():
            return name
    wanted = text.strip().casefold()
    longer = [name for name in names if wanted and name.casefold().startswith(wanted)]
    meant = _USUAL_MEANING.get(wanted) or min(longer, key=len, default=wanted)
    hint = did_you_mean(meant, names, cutoff=0.6) or "."
    listing = f" Choose from: {', '.join(names)}" if len(names) <= _MOST_NAMES_LISTED else ""
    raise InputError(f"unknown {kind} {text!r}{hint}{listing}")


def choose_several(
    kind: str, text: str, usual: Sequence[str], others: Sequence[str] = ()
) -> list[str]:
    """The names in a comma list, each once, where `all` stands for the usual ones."""
    words = [word for word in text.split(",") if word.strip()] or [text]
    chosen = [choose(kind, word, [*usual, *others, "all"]) for word in words]
    chosen = [*usual, *chosen] if "all" in chosen else chosen
    return [name for name in dict.fromkeys(chosen) if name != "all"]


def parse_dtypes(text: str) -> list[str]:
    return choose_several("dtype", text, DTYPES, OTHER_DTYPES)


def parse_modes(text: str) -> list[str]:
    return choose_several("mode", "all" if text.strip().casefold() == "both" else text, MODES)


def parse_variant(text: str) -> str:
    """One, or several joined by `+`, as `Case.variant` spells it."""
    words = (text.strip() or NO_VARIANT).split("+")
    names = [choose("variant", word, [NO_VARIANT, *VARIANTS]) for word in words]
    return combined(name for name in names if name != NO_VARIANT)


def parse_variants(text: str) -> list[str]:
    """`all` stands for each by itself, and for none. It skips those whose library is missing."""
    chosen = []
    for word in [word for word in text.split(",") if word.strip()] or [text]:
        is_all = (
            "+" not in word and choose("variant", word, [NO_VARIANT, *VARIANTS, "all"]) == "all"
        )
        chosen += ["", *VARIANTS] if is_all else [parse_variant(word)]
        if not is_all and (lack := missing_extra(chosen[-1])):
            raise InputError(lack)
    if reason := next(filter(None, map(conflict, chosen)), None):
        raise InputError(reason)
    return list(dict.fromkeys(chosen))


def expand(
    template: Case,
    models: Sequence[str],
    dtypes: Sequence[str],
    modes: Sequence[str],
    variants: Sequence[str] = ("",),
) -> list[Case]:
    """Every combination, category by category, with the template's other settings."""
    return [
        replace(template, model=model, dtype=dtype, mode=mode, variant=variant)
        for variant in variants
        for dtype in dtypes
        for mode in modes
        for model in models
    ]
