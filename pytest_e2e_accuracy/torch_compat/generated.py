"""Reads the Python module that Inductor generates: its kernels, and the calls of them."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

_LANGUAGES = {"async_compile.cpp_pybinding": "cpp", "async_compile.triton": "triton"}
_CPP_SIGNATURE = re.compile(r'extern "C"[^(]*\(([^)]*)\)')
_TRITON_SIGNATURE = re.compile(r"@triton\.jit\s+def \w+\(([^)]*)\)")
_TRITON_OUTPUT = re.compile(r"(in_out|out|ws)_ptr")
_FROM_WORKSPACE = re.compile(r"^\s*(\w+) = (workspace_\d+)\[", re.M)


@dataclass(frozen=True)
class Parameter:
    name: str
    is_written: bool
    is_only_loaded: bool = False
    """Inductor may keep a buffer for a result in place, and then need not store that result."""


@dataclass(frozen=True)
class Kernel:
    name: str
    language: str
    definition: str
    """The statement that compiles it."""
    source: str
    parameters: tuple[Parameter, ...]


class GeneratedCode:
    def __init__(self, text: str) -> None:
        tree = self.tree = ast.parse(text)
        lines = text.split("\n")
        found = (_kernel(statement, lines) for statement in tree.body)
        self.kernels = {kernel.name: kernel for kernel in found if kernel}
        self.arguments = {
            node.lineno: [ast.unparse(argument) for argument in node.args]
            for node in ast.walk(tree)
            if isinstance(node, ast.Call)
            and ast.unparse(node.func).removesuffix(".run") in self.kernels
        }
        """By line, the buffers that a kernel is called with."""
        self.workspaces: dict[str, str] = dict(_FROM_WORKSPACE.findall(text))
        """For each buffer that Python sums up from a kernel's partial results, where they are."""


def _kernel(statement: ast.stmt, lines: list[str]) -> Kernel | None:
    match statement:
        case ast.Assign([ast.Name(name)], ast.Call(maker, [_, ast.Constant(str(source)), *_])):
            language = _LANGUAGES.get(ast.unparse(maker))
        case _:
            return None
    signatures = (_CPP_SIGNATURE if language == "cpp" else _TRITON_SIGNATURE).findall(source)
    if language is None or not signatures:
        return None
    declarations = [part.strip() for part in signatures[-1].split(",") if part.strip()]
    if language == "cpp":
        parameters = [_cpp_parameter(text, source) for text in declarations]
    else:
        parameters = [Parameter(text, bool(_TRITON_OUTPUT.match(text))) for text in declarations]
    definition = "\n".join(lines[statement.lineno - 1 : statement.end_lineno])
    return Kernel(name, language, definition, source.strip() + "\n", tuple(parameters))


def _cpp_parameter(declaration: str, source: str) -> Parameter:
    name = declaration.split()[-1]
    uses = len(re.findall(rf"\b{name}\b", source)) - 1
    loads = len(re.findall(rf"(?:loadu\(|auto tmp\d+ = ){name}(?: \+|\[)", source))
    is_written = "*" in declaration and not declaration.startswith("const")
    return Parameter(name, is_written, is_only_loaded=name.startswith("in_out") and uses == loads)
