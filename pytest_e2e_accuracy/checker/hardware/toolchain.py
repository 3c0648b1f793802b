"""Whether Inductor has the programs and headers that it needs on a device."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch

from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.device_kinds import Tool, kind_of

_VARIABLES = {"C": "CC", "C++": "CXX"}
_PACKAGES = {"C": "gcc or clang", "C++": "g++ or clang++"}
_LINES_SHOWN = 8


def compiler_for(language: str) -> str:
    """The one that Inductor or Triton will call."""
    if language == "C":
        return os.environ.get("CC", "gcc" if shutil.which("gcc") else "clang")
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def lacks(device: torch.device) -> list[str]:
    """Each with what to install. This takes well under a second, and compiles no kernel."""
    kind, found = kind_of(device.type), []
    language, tools = kind.host_compiler or "C++", kind.tools
    if kind.host_compiler and (fault := _fault_of(language)):
        found.append(
            f"Inductor needs a working {language} compiler, and {compiler_for(language)!r} {fault}:"
            f" install {_PACKAGES[language]}, or name one in {_VARIABLES[language]}"
        )
        tools = tuple(tool for tool in tools if not tool.headers)
    missing = (tool for tool in tools if not _is_there(tool, language))
    return found + [f"Inductor needs {t.name} on {device.type}: {t.remedy}" for t in missing]


def fault_of_a_tiny_kernel(device: torch.device, backend: object) -> str | None:
    """None if the backend compiles one line, and gets it right."""
    x = torch.arange(64.0)
    try:
        compiled = torch.compile(_one_line, backend=backend)  # type: ignore[call-overload]
        result = compiled(x.to(device)).cpu()
    except Exception as error:
        if is_trouble(error):
            raise
        lines = f"{type(error).__name__}: {error}".splitlines()
        telling = dict.fromkeys([lines[0], *(line for line in lines if "error" in line.lower())])
        return "\n".join(line[:300] for line in list(telling)[:_LINES_SHOWN])
    return None if result.equal(_one_line(x)) else "it gets 2 * x + 1 wrong"


def _one_line(x: torch.Tensor) -> torch.Tensor:
    return 2 * x + 1


def _is_there(tool: Tool, language: str) -> bool:
    return (
        any(map(shutil.which, tool.programs))
        or any(map(importlib.util.find_spec, tool.modules))
        or any(any(metadata.distributions(name=name)) for name in tool.distributions)
        or any(map(os.environ.get, tool.variables))
        or (bool(tool.headers) and not _fault_of(language, tool.headers))
    )


def _fault_of(language: str, headers: Sequence[str] = ()) -> str | None:
    if not shutil.which(compiler := compiler_for(language)):
        return "was not found"
    # Only whether they can be found: some need the flags of a real build.
    lines = [f"#if !__has_include(<{header}>)\n#error\n#endif" for header in headers]
    lines += ["#include <stdint.h>", "int64_t answer(void) { return 1; }\n"]
    # Debian's Python names a folder under /usr/local that has no headers.
    includes = [f"-I{sysconfig.get_path('include', s)}" for s in sysconfig.get_scheme_names()]
    includes.append(f"-I{sys.prefix}/include")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "small.c" if language == "C" else "small.cpp")
        source.write_text("\n".join(lines))
        library = source.with_suffix(".so")
        command = [compiler, "-shared", "-fPIC", *includes, str(source), "-o", str(library)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            return f"does not start ({error})"
        if done.returncode or not library.exists():
            return f"cannot build a library ({done.stderr.strip() or 'it printed nothing'})"
    return None
