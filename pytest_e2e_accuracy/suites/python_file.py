"""Users' own models: a `.py` file, or a folder of them, each with `build()`."""

from __future__ import annotations

import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType

from torch import nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError, did_you_mean
from pytest_e2e_accuracy.suites.workload import UnknownModelError, Workload, as_inputs


def build(case: Case) -> Workload:
    path = _locate(case)
    names = vars(_load(path))
    build_model = names.get("build")
    if not callable(build_model):
        hint = "; start its name with _ to leave it out" if Path(case.source).is_dir() else ""
        raise InputError(f"{path} has no function build(){hint}")
    built = build_model()
    if not (
        isinstance(built, tuple | list) and len(built) == 2 and isinstance(built[0], nn.Module)
    ):
        raise InputError(f"{path}: build() must return (module, inputs), not {_outline(built)}")
    between_calls, state = (names.get(name) for name in ("between_calls", "python_state"))
    return Workload(built[0], as_inputs(built[1]), between_calls=between_calls, python_state=state)


def _locate(case: Case) -> Path:
    source = Path(case.source).resolve()
    files = {path.stem: path for path in (source.glob("*.py") if source.is_dir() else [source])}
    if case.model not in files:
        hint = did_you_mean(case.model, files)
        raise UnknownModelError(f"{case.source} has no model {case.model!r}{hint}")
    return files[case.model]


def _load(path: Path) -> ModuleType:
    # A name of its own, or `random.py` would take the place of the library's.
    name = "e2e_model_" + re.sub(r"\W", "_", path.stem)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    # Dynamo imports the module again, by name.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


def _outline(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(type(item).__name__ for item in value)})"
    return type(value).__name__
