"""The text of a repro: of a graph's lines, a model, its calls, a kernel or an operator."""

from __future__ import annotations

import ast
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from pytest_e2e_accuracy.case import AS_BUILT, Case
from pytest_e2e_accuracy.torch_compat import configs, scripts
from pytest_e2e_accuracy.triage.kernels.recording import Launch
from pytest_e2e_accuracy.triage.kernels.replay import BufferValue
from pytest_e2e_accuracy.triage.portable import call_saved, excess, was_overrun, with_guard

NAME = "repro.py"


@dataclass
class Conditions:
    """How the failing run was compiled."""

    backend: str
    device: str
    training: bool
    autocast: str | None
    tf32: bool
    scale: float
    settings: dict[str, Any]
    guarded: bool
    """Look for writes past the end of a buffer."""
    arguments: dict[str, Any]
    """For `torch.compile`."""


def for_graph(
    function: str, names: Sequence[str], dynamic: Sequence[tuple[int, int]], conditions: Conditions
) -> str:
    return _render(conditions, source=function, model=None, names=list(names), dynamic_axes=dynamic)


def for_model(source: str, case: Case, model: Mapping[str, Any], conditions: Conditions) -> str:
    """`source` defines `build()`. Without one, the case's suite builds the model."""
    return _render(conditions, **_of_the_model(source, case, model))


def for_calls(
    source: str,
    case: Case,
    model: Mapping[str, Any],
    conditions: Conditions,
    tolerances: Mapping[str, float],
    twice: bool,
) -> str:
    """Holds all that the calls do to these keys against eager. `twice` first fills the caches."""
    hooks = {name: model[name] for name in ("between_calls", "python_state")}
    values = {**_of_the_model(source, case, model), **hooks, "tolerances": dict(tolerances)}
    return _render(conditions, "calls_repro", twice=twice, **values)


def _of_the_model(source: str, case: Case, model: Mapping[str, Any]) -> dict[str, Any]:
    lines, future = source.split("\n"), list[str]()
    for statement in reversed(ast.parse(source).body):
        is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
        is_main = isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
        if is_future or is_main:
            del lines[statement.lineno - 1 : statement.end_lineno]
            future += [ast.unparse(statement)] * is_future
    gradients = model["training"] and model["input_gradients"]
    described = {**model, "case": case.to_json(), "gradients": gradients}
    described |= {"dtype": "None"} if case.dtype == AS_BUILT else {}
    return {"source": "\n".join(lines).strip(), "model": described, "future": future}


def write_for_kernel(folder: Path, launch: Launch, wrong: BufferValue | None = None) -> str:
    folder.mkdir(exist_ok=True)
    path, expected = folder / "kernel_repro.py", {}
    if wrong is not None and wrong.expected is not None:
        expected[wrong.buffer] = {**wrong.expected, "partial_sums": wrong.content.partial_sums}
    data = {"names": launch.buffers, "arguments": launch.before, "homes": launch.homes}
    torch.save({**data, "expected": expected}, path.with_suffix(".pt"))
    text = scripts.render(
        "kernel_repro",
        kernel=launch.kernel,
        launch=launch.tuning,
        settings={configs.of_inductor("compile_threads"): 1},
        helpers=_source_of(excess, with_guard, was_overrun),
    )
    path.write_text(text, encoding="utf-8")
    return str(path)


def write_for_operator(
    path: Path, operator: str, device: str, tf32: bool, arguments: Any, expected: Mapping[int, Any]
) -> None:
    path.parent.mkdir(exist_ok=True)
    torch.save({"arguments": arguments, "expected": dict(expected)}, path.with_suffix(".pt"))
    helpers = _source_of(excess, call_saved)
    text = scripts.render(
        "operator_repro", operator=operator, device=device, tf32=tf32, helpers=helpers
    )
    path.write_text(text, encoding="utf-8")


def with_imports(script: str, modules: Sequence[str], folders: Sequence[str] = ()) -> str:
    """The script with the user's own modules, where the failure needs them."""
    if not modules and not folders:
        return script
    homes = dict.fromkeys([*filter(None, map(_home, modules)), *folders])
    lines = ["", "# The failure needs code that is not torch's.", f"sys.path += {list(homes)!r}"]
    lines += [f"__import__({module!r})" for module in modules]
    return script.replace(scripts.USER_IMPORTS, "\n".join(lines), 1)


def needs(script: str) -> list[str]:
    """The modules that it imports besides torch and the standard library."""
    names = []
    for node in ast.walk(ast.parse(script)):
        match node:
            case ast.Import(aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(str(name)) | ast.Call(
                ast.Name("__import__"), [ast.Constant(str(name))]
            ):
                names.append(name)
    known = {"torch", "triton", *sys.stdlib_module_names}
    return sorted({name for name in names if name.partition(".")[0] not in known})


def with_workaround(script: str, workaround: str) -> str:
    head, separator, tail = script.rpartition("\nclass Repro:")
    return f"{head}\n{workaround}\n{separator}{tail}"


def _home(module: str) -> str | None:
    """The folder on the path that has the module. Nothing is imported to find it."""
    spec = importlib.util.find_spec(module.partition(".")[0])
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return str(Path(place).parent) if place else None


def _render(conditions: Conditions, template: str = "repro", **values: Any) -> str:
    known = configs.current_settings()
    values = {"future": (), **asdict(conditions), **values}
    values["device"] = conditions.device.partition(":")[0]
    values["settings"] = {
        k: False for k in configs.NO_GRAPH_CACHES if k in known
    } | conditions.settings
    guards = (with_guard, was_overrun) if conditions.guarded else ()
    return scripts.render(template, helpers=_source_of(excess, *guards), **values)


def _source_of(*functions: Callable[..., Any]) -> str:
    return "\n\n".join(map(inspect.getsource, functions))
