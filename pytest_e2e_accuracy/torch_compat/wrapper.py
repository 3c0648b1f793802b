"""The function in Inductor's generated module that calls the kernels, as a list of steps."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from pytest_e2e_accuracy.torch_compat.generated import GeneratedCode

_LIBRARY = re.compile(r"extern_kernels\.|torch\.ops\.|aten\.")
_IN_PLACE = re.compile(r"[a-z\d]_(\.\w+)?$")
_PART = re.compile(r"(buf\d+|workspace_\d+)\[")
_HOOK = "_after_step"


@dataclass(eq=False)
class Step:
    """One call of a generated kernel, or of a library."""

    name: str
    source: str
    """Empty for a library."""
    statement: ast.stmt
    writes: dict[str, str]
    """Each buffer, with the expression that gives it just after the call."""
    arguments: str
    """All but the buffers' names."""


class Wrapper:
    def __init__(self, module: ModuleType, text: str) -> None:
        self._module, self._code = module, GeneratedCode(text)
        self._lines, tree = text.splitlines(), self._code.tree
        classes = (each.body for each in tree.body if isinstance(each, ast.ClassDef))
        statements = (statement for body in (tree.body, *classes) for statement in body)
        self._function = next(
            (s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "call"), None
        )
        self.steps: list[Step] = []
        for statement in _flat(self._function.body if self._function else []):
            self._read(statement)
        called = {step.name for step in self.steps}
        self.is_closed = not self._function or not called >= self._code.kernels.keys()
        """It is in C++, or calls kernels elsewhere, as in the branches of a condition."""

    def with_hook(self, hook: Callable[[Step, Mapping[str, Any]], None]) -> Callable[..., Any]:
        """A copy of `call` that shows each step what it has just written."""
        assert self._function
        numbers = {step.statement: number for number, step in enumerate(self.steps)}

        def hooked(body: list[ast.stmt]) -> Iterator[ast.stmt]:
            for statement in body:
                if isinstance(statement, ast.With):
                    inner = ast.With(statement.items, list(hooked(statement.body)))
                    yield ast.copy_location(inner, statement)
                    continue
                yield statement
                if (number := numbers.get(statement)) is not None:
                    names = ", ".join(map("=".join, self.steps[number].writes.items()))
                    yield from ast.parse(f"{_HOOK}({number}, {names})").body

        def after(number: int, **written: Any) -> None:
            hook(self.steps[number], written)

        tree = ast.parse("def call(args, self=None): pass")
        tree.body[0].body = list(hooked(self._function.body))  # type: ignore[attr-defined]
        names = {**vars(self._module), _HOOK: after}
        exec(compile(tree, str(self._module.__file__), "exec"), names)
        function: Callable[..., Any] = names["call"]
        return function

    def _read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value) if part := _PART.match(ast.unparse(value)):
                # One of a library's results, or the sum of a kernel's partial ones.
                self._name_result(name, part[1], part.string.removeprefix(part[1]))
            case ast.Assign([ast.Name(name)], ast.Name(result)):
                # A library's only result. Memory that is taken over has a comment, such as "reuse".
                if "#" not in self._lines[statement.lineno - 1]:
                    self._name_result(name, result)
            case ast.Assign([ast.Name(result)], ast.Call() as call):
                self._add(statement, call, [result])
            case ast.Expr(ast.Call() as call):
                self._add(statement, call, [])

    def _name_result(self, name: str, written: str, selection: str = "") -> None:
        if step := next((s for s in reversed(self.steps) if written in s.writes), None):
            step.writes[name] = step.writes[written] + selection

    def _add(self, statement: ast.stmt, call: ast.Call, writes: list[str]) -> None:
        name = ast.unparse(call.func).removesuffix(".run")
        if kernel := self._code.kernels.get(name):
            pairs = zip(call.args, kernel.parameters, strict=False)
            written = [arg for arg, p in pairs if p.is_written and not p.is_only_loaded]
        elif _LIBRARY.match(name) and "assert" not in name:
            written = [keyword.value for keyword in call.keywords if keyword.arg == "out"]
            written += call.args[:1] if _IN_PLACE.search(name) else []
        else:
            return
        writes += [arg.id for arg in written if isinstance(arg, ast.Name)]
        constants = (node.value for node in ast.walk(call) if isinstance(node, ast.Constant))
        source = kernel.source if kernel else ""
        buffers = {buffer: buffer for buffer in writes}
        self.steps.append(Step(name, source, statement, buffers, repr(list(constants))))


def _flat(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield from _flat(statement.body) if isinstance(statement, ast.With) else [statement]
