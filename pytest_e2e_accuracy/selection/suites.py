"""Which suite `--e2e-suite` means, and which models it has."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_e2e_accuracy.case import QUICK_SUITE
from pytest_e2e_accuracy.errors import InputError, nearest
from pytest_e2e_accuracy.selection.lists import read_list
from pytest_e2e_accuracy.selection.matrix import choose
from pytest_e2e_accuracy.selection.tables.table import Notify
from pytest_e2e_accuracy.shipped import SHIPPED

_BUILDER_OF_SUITE = {
    "huggingface": "pytest_e2e_accuracy.suites.huggingface",
    QUICK_SUITE: "pytest_e2e_accuracy.suites.huggingface",
    "huggingface_all": "pytest_e2e_accuracy.suites.huggingface",
    "timm_models": "pytest_e2e_accuracy.suites.timm_models",
    "diffusers": "pytest_e2e_accuracy.suites.diffusers",
    "torchbench": "pytest_e2e_accuracy.suites.torchbench",
}
WHOLE_OF_SUITE = {QUICK_SUITE: "huggingface"}
"""A part has the rules and the durations of the whole."""
_FILE_BUILDER = "pytest_e2e_accuracy.suites.python_file"
_UNSAFE_IN_ID = re.compile(r"[^A-Za-z0-9_.-]+")


@dataclass(frozen=True)
class Suite:
    name: str
    """As it stands in ids and reports."""
    builder: str
    """The module that builds the models, as an import string."""
    source: str = ""
    """The `.py` file or the folder, as the user gave it; empty for a named suite."""
    model_list: Path | None = None
    rules: Path | None = None

    def __post_init__(self) -> None:
        if not self.name or _UNSAFE_IN_ID.search(self.name):
            raise InputError(
                f"the suite name {self.name!r} may hold only letters, digits, '_', '.' and '-'"
            )


def shipped_suites() -> list[Suite]:
    return [
        Suite(name, builder, "", SHIPPED / f"{name}.txt", _if_present(SHIPPED / rules))
        for name, builder in _BUILDER_OF_SUITE.items()
        for rules in [f"{WHOLE_OF_SUITE.get(name, name)}.rules.toml"]
    ]


def resolve_suite(text: str, extra: Sequence[Suite] = ()) -> Suite:
    """The suite of this name, or else at this path. `extra` are other packages' suites."""
    named: dict[str, Suite] = {}
    for suite in (*shipped_suites(), *extra):
        if (other := named.setdefault(suite.name.casefold(), suite)) != suite:
            raise InputError(
                f"two suites are named {suite.name!r}: {other.builder} and {suite.builder}"
            )
    if text.strip().casefold() in named:
        return named[text.strip().casefold()]
    source = os.path.expanduser(text)
    if os.path.exists(source):
        return _suite_at(source)
    path = Path(source)
    if os.sep in source or path.suffix == ".py":
        match = nearest(path.name, sorted(entry.name for entry in path.parent.glob("*")))
        hint = f"; did you mean {str(path.parent / match)!r}?" if match else ""
        raise InputError(f"unknown suite {text!r}: no such file or folder{hint}")
    try:
        return named[choose("suite", text, [suite.name for suite in named.values()]).casefold()]
    except InputError as error:
        raise InputError(f"{error}; or give a .py file, or a folder of them") from None


def model_names(suite: Suite, model_list: str = "", notify: Notify | None = None) -> list[str]:
    """The models to run: those of the user's list if there is one, or else the suite's own."""
    if model_list:
        return read_list(Path(model_list).expanduser(), known_names(suite), notify)
    if not suite.source and not suite.model_list:
        raise InputError(f"the suite {suite.name!r} has no list of its own: give --e2e-models")
    return _own_names(suite)


def known_names(suite: Suite) -> list[str]:
    """Every name that the suite's builder is known to answer to."""
    relatives = [s for s in shipped_suites() if s.builder == suite.builder and s != suite]
    return [name for member in (suite, *relatives) for name in _own_names(member)]


def _own_names(suite: Suite) -> list[str]:
    if suite.model_list:
        return read_list(Path(suite.model_list))
    return [file.stem for file in _model_files(Path(suite.source))] if suite.source else []


def _suite_at(source: str) -> Suite:
    path = Path(os.path.abspath(source))
    if path.is_dir():
        name, rules = path.name, path / "rules.toml"
    elif path.suffix == ".py":
        name, rules = path.stem, path.with_suffix(".rules.toml")
    else:
        raise InputError(
            f"{source}: a suite is a name, a .py file or a folder of them; "
            "a list of models goes in --e2e-models"
        )
    files = _model_files(path)
    if not files:
        raise InputError(f"{source}: no models: the folder has no .py file with a build()")
    for file in files:
        if "::" in file.stem or not file.stem.isprintable():
            raise InputError(f"{str(file)!r}: rename it: a test's id cannot hold this name")
    # A leading dash would make the id an option on a command line.
    safe_name = _UNSAFE_IN_ID.sub("_", name).lstrip("-.") or "models"
    return Suite(safe_name, _FILE_BUILDER, source, None, _if_present(rules))


def _model_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.glob("*.py")
        if not file.name.startswith(("_", ".")) and file.name != "conftest.py" and not file.is_dir()
    )


def _if_present(path: Path) -> Path | None:
    return path if path.is_file() else None
