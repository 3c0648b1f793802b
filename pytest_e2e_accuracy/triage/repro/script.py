"""The text of a repro. Users' text enters it only as Python literals, or as their own source."""

from __future__ import annotations

import ast
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_e2e_accuracy.triage import bounds

NAME = "repro.py"
STARTED = "Running the compiled code"
WRONG = "Wrong: "
_USER_IMPORTS = "# No other import is needed."
PREAMBLE = f"""\
import os
import sys
import tempfile
from pathlib import Path

# Cached kernels would outlive a fix to Triton or the C++ compiler.
CACHE = tempfile.TemporaryDirectory()
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", CACHE.name)

import torch
import torch._functorch.config
import torch._inductor.config
{_USER_IMPORTS}
"""
_LOAD_GRAPH = """\
        calls = [tree_map_only(torch.Tensor, prepare, inputs) for inputs in data["calls"]]
        watched = dict(zip({names!r}, calls[-1]))
        for position, axis in {dynamic!r}:
            torch._dynamo.maybe_mark_dynamic(calls[0][position], axis)
        return forward, calls, watched"""
_LOAD_MODEL = """\
        torch.manual_seed({seed})
        model, inputs = build()
        inputs = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
        model.to({device!r}, dtype or {dtype}).train(self.TRAINING)
        model.load_state_dict(data["weights"])

        def like(example, saved):
            tensor = saved.to({device!r})
            tensor = prepare(tensor.requires_grad_({gradients} and tensor.is_floating_point()))
            vars(tensor).update(vars(example))  # Its dynamic marks.
            return tensor

        calls = [
            tree_map_only(torch.Tensor, lambda example: like(example, saved.pop(0)), inputs)
            for saved in data["calls"]
        ]
        state = {{**dict(model.named_parameters()), **dict(model.named_buffers())}}
        return model, calls, {{"input": calls[-1], **state}}"""
_GUARDS = '''\
GUARDS = []


def allocate_with_guard(shape, strides, dtype):
    """A stray write crashes only by luck, so known bytes follow each of Inductor's buffers."""
    span = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage().nbytes()
    memory = torch.full((span + 65536,), 0xA5, dtype=torch.uint8, device={device!r})
    GUARDS.append(memory[span:])
    return memory.view(dtype).as_strided(shape, strides)


torch._C._dynamo.guards._empty_strided_{device} = allocate_with_guard

'''  # noqa: E501
_CHECK_GUARDS = f"""\
        if any((guard != 0xA5).any() for guard in GUARDS):
            sys.exit({WRONG + "a kernel wrote past the end of a buffer"!r})
"""
_SCRIPT = '''\
"""Shows a torch.compile bug. Exits 0 only if the compiled code runs and is right."""

{future}{preamble}from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

{settings}

{guards}{subject}


{excess}

class Repro:
    BACKEND = {backend}
    TRAINING = {training}

    def load(self, data, dtype):
        def prepare(tensor):
            if dtype is not None and tensor.is_floating_point():
                tensor = tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)
            if tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
                tensor = tensor.clone()  # A leaf could not be changed in place.
                tensor.retain_grad()
            return tensor

{load}

    def run(self, compiled, dtype=None, seed=0):
        function, calls, watched = self.load(self.data(), dtype)
        if compiled:
            function = torch.compile(function, backend=self.BACKEND)
        torch.manual_seed(seed)
        with torch.set_grad_enabled(self.TRAINING):
            with {autocast}:
                for inputs in calls:
                    outputs = function(**inputs) if isinstance(inputs, dict) else function(*inputs)
            results = self.named("output", outputs)
            if roots := [result for result in results.values() if result.requires_grad]:
                generator = torch.Generator().manual_seed(0)
                weights = [torch.randint(-4, 4, r.shape, generator=generator) + 0.5 for r in roots]
                torch.autograd.backward(roots, [w.to(r) * {scale} for w, r in zip(weights, roots)])
{check_guards}        for name, tensor in self.named("", watched).items():
            results[name] = tensor
            if tensor.requires_grad and tensor.grad is not None:
                results[name + ".grad"] = tensor.grad
        return results

    def named(self, prefix, tree):
        leaves = tree_leaves_with_path(tree)
        return {{prefix + keystr(path): x for path, x in leaves if isinstance(x, torch.Tensor)}}

    def data(self):
        return torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)

    def main(self):
        eager = self.run(compiled=False)
        print({started!r}, flush=True)
        compiled = self.run(compiled=True)
        wrong = []
        for name, expected in self.data()["expected"].items():
            times = excess(compiled.get(name), expected)
            print(f"{{name}}: error / allowed: eager {{excess(eager[name], expected):.2g}}, compiled {{times:.2g}}")
            if times > 1 or compiled[name].dtype != eager[name].dtype:
                wrong.append(name)
        return {wrong!r} + ", ".join(wrong) if wrong else 0


if __name__ == "__main__":
    sys.exit(Repro().main())
'''  # noqa: E501


@dataclass
class Conditions:
    """How the failing run was compiled."""

    backend: str
    device: str
    training: bool
    autocast: str | None
    scale: float
    settings: dict[str, Any]
    guarded: bool
    """Look for writes past the end of a buffer."""


def for_graph(
    function: str, names: Sequence[str], dynamic: Sequence[tuple[int, int]], conditions: Conditions
) -> str:
    load = _LOAD_GRAPH.format(names=list(names), dynamic=list(dynamic))
    return _render(function, load, conditions)


def for_model(source: str, seed: int, dtype: str, gradients: bool, conditions: Conditions) -> str:
    """`source` defines `build()`."""
    lines, future = source.split("\n"), ""
    for statement in reversed(ast.parse(source).body):
        is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
        is_main = isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
        if is_future or is_main:
            del lines[statement.lineno - 1 : statement.end_lineno]
            future += f"{ast.unparse(statement)}\n\n" * is_future
    load = _LOAD_MODEL.format(seed=seed, device=conditions.device, dtype=dtype, gradients=gradients)
    return _render("\n".join(lines).strip(), load, conditions, future)


def with_imports(script: str, modules: Sequence[str], folders: Sequence[str] = ()) -> str:
    """The script with the user's own modules, where the failure needs them."""
    if not modules and not folders:
        return script
    homes = dict.fromkeys([*filter(None, map(_home, modules)), *folders])
    lines = ["", "# The failure needs code that is not torch's.", f"sys.path += {list(homes)!r}"]
    lines += [f"__import__({module!r})" for module in modules]
    return script.replace(_USER_IMPORTS, "\n".join(lines), 1)


def with_workaround(script: str, workaround: str) -> str:
    head, separator, tail = script.rpartition("\nclass Repro:")
    return f"{head}\n{workaround}\n{separator}{tail}"


def _home(module: str) -> str | None:
    """The folder on the path that has the module. Nothing is imported to find it."""
    spec = importlib.util.find_spec(module.partition(".")[0])
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return str(Path(place).parent) if place else None


def _render(subject: str, load: str, conditions: Conditions, future: str = "") -> str:
    device = conditions.device.partition(":")[0]
    settings = {"fx_graph_cache": False, **conditions.settings}
    lines = [f"torch._inductor.config.{key} = {value!r}" for key, value in settings.items()]
    lines.append("torch._functorch.config.enable_autograd_cache = False")
    if device != "cpu":
        lines.append("torch.backends.cudnn.allow_tf32 = False")
    backend = repr(conditions.backend)
    if ":" in conditions.backend:
        backend = f"staticmethod(__import__('pkgutil').resolve_name({backend}))"
    autocast = conditions.autocast or "enabled=False"
    return _SCRIPT.format(
        future=future,
        preamble=PREAMBLE,
        settings="\n".join(lines) + "\n",
        subject=subject,
        guards=_GUARDS.format(device=device) + "\n" if conditions.guarded else "",
        check_guards=_CHECK_GUARDS if conditions.guarded else "",
        excess=bounds.excess_source(),
        backend=backend,
        training=conditions.training,
        load=load,
        autocast=f"torch.autocast({device!r}, {autocast})",
        scale=conditions.scale / 16,
        started=STARTED,
        wrong=WRONG,
    )
