"""The cases that a baseline's file or row is about, as its name or its cells tell."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_e2e_accuracy.case import KNOWN_DTYPES, MODES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.matrix import choose
from pytest_e2e_accuracy.variants import backend_of

AXIS_OF_COLUMN = {
    **dict.fromkeys(("dtype", "dtypes", "data_type", "datatype", "precision"), "dtype"),
    **dict.fromkeys(("mode", "modes"), "mode"),
    **dict.fromkeys(("dev", "device", "devices", "device_type"), "device"),
    "backend": "backend",
    "suite": "suite",
}
AXES_IN_NAMES = ("dtype", "mode", "device")

_EVERY = ("all", "any", "both", "*")
_AMP_OF_WORD = {
    **dict.fromkeys(("bf16", "bfloat16"), "amp_bf16"),
    **dict.fromkeys(("fp16", "float16"), "amp_fp16"),
}
_ACCELERATORS = ("cuda", "xpu", "mps", "npu", "hpu", "mtia", "mlu", "musa", "xla", "privateuseone")
_MEANINGS = {
    "dtype": {
        **{dtype: {dtype} for dtype in KNOWN_DTYPES},
        "fp32": {"float32"},
        "bf16": {"bfloat16"},
        "fp16": {"float16"},
        "amp": set(_AMP_OF_WORD.values()),
        **{f"amp_{word}": {dtype} for word, dtype in _AMP_OF_WORD.items()},
        **{f"{word}_amp": {dtype} for word, dtype in _AMP_OF_WORD.items()},
    },
    "mode": {
        **{mode: {mode} for mode in MODES},
        "train": {"training"},
        "infer": {"inference"},
        "eval": {"inference"},
    },
    "device": {
        **{device: {device} for device in ("cpu", *_ACCELERATORS)},
        "rocm": {"cuda"},
        "gpu": {"cuda", "xpu", "mps"},
    },
}
_SEPARATORS = re.compile(r"[\W_]+")


@dataclass(frozen=True)
class Scope:
    limits: Mapping[str, set[str]] = field(default_factory=dict)
    """By axis, in lower case. Any value will do on an axis that is not here."""

    def holds(self, case: Case) -> bool:
        return all(value_on(axis, case).casefold() in own for axis, own in self.limits.items())

    def clash(self, other: Scope) -> str | None:
        """An axis on which no case can be in both."""
        apart = (a for a, own in self.limits.items() if own.isdisjoint(other.limits.get(a, own)))
        return next(apart, None)


def value_on(axis: str, case: Case) -> str:
    if axis == "device":
        return case.device.partition(":")[0]
    return backend_of(case) if axis == "backend" else str(getattr(case, axis))


def scope_of_name(path: Path, other_names: Iterable[str], columns: Iterable[str]) -> Scope:
    """`other_names`, such as a suite called `cpu_models`, say nothing of the axes."""
    stem = _SEPARATORS.sub("_", path.stem.casefold())
    for name in filter(None, other_names):
        whole = re.escape(_SEPARATORS.sub("_", name.casefold()))
        stem = re.sub(rf"(.*)(?<![a-z]){whole}(?![a-z])", r"\1", stem)
    told_by_rows = {
        "dtype" if name in KNOWN_DTYPES else AXIS_OF_COLUMN.get(name) for name in columns
    }
    limits = {}
    for axis, meanings in _MEANINGS.items():
        words = [found[0] for found in _words(axis, stem)]
        if not words:
            continue
        common = set.intersection(*(meanings[word] for word in words))
        if not common and axis not in told_by_rows:
            raise InputError(
                f"{path}: its name tells more than one {axis} ({', '.join(words)}): "
                f"rename the file, or add a {axis!r} column"
            )
        limits[axis] = common or set.union(*(meanings[word] for word in words))
    return Scope(limits)


def scope_of_cells(cells: Mapping[str, str]) -> Scope:
    """`cells` are by axis. An empty one sets no limit."""
    told = {axis: cell for axis, cell in cells.items() if cell.casefold() not in ("", *_EVERY)}
    return Scope({axis: _meaning(axis, cell) for axis, cell in told.items()})


def axis_told_by(column: Iterable[str]) -> str | None:
    """The axis whose values are all that a column holds, whatever its heading."""
    words = {_word(cell.partition(":")[0]) for cell in column} - {"", *_EVERY}
    return next((axis for axis, own in _MEANINGS.items() if words and words <= own.keys()), None)


def dtypes_in_stem(stem: str) -> Iterator[tuple[str, set[str]]]:
    """Each reading of a file's stem: the rest of it, and the dtypes that the file is for."""
    yield stem, set(KNOWN_DTYPES)
    for found in _words("dtype", stem):
        rest = f"{stem[: found.start()]}{stem[found.end() + 1 :]}".strip("_")
        yield rest, _MEANINGS["dtype"][found[0]]


def _words(axis: str, stem: str) -> Iterator[re.Match[str]]:
    longest_first = "|".join(sorted(_MEANINGS[axis], key=len, reverse=True))
    return re.finditer(rf"(?<![a-z])(?:{longest_first})(?![a-z])", stem)


def _meaning(axis: str, cell: str) -> set[str]:
    text = cell.casefold()
    if axis == "device":  # Any word may be an out-of-tree device.
        kind = text.partition(":")[0]
        if not re.fullmatch(r"[a-z]\w*", kind):
            raise InputError(f"{cell!r} is not one device, such as cpu, cuda or xpu")
        return _MEANINGS[axis].get(kind, {kind})
    if axis not in _MEANINGS:
        return {text}
    ours = KNOWN_DTYPES if axis == "dtype" else MODES
    return _MEANINGS[axis].get(_word(cell)) or {choose(axis, cell, ours)}


def _word(cell: str) -> str:
    return _SEPARATORS.sub("_", cell.casefold().removeprefix("torch."))
