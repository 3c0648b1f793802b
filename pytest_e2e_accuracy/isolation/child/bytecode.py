"""Saves a run from compiling torch's Python source on one core, where it has no `.pyc` files.

That is so after uv has installed it, wherever PYTHONDONTWRITEBYTECODE is set or the folder is
read-only, and it is half of the start-up.
"""

from __future__ import annotations

import compileall
import importlib.util
import os
import sys
from pathlib import Path

_WITNESS = "torch/_inductor/compile_fx.py"
# In about the order of their imports.
_FOLDERS = (
    "numpy/**/*.py",
    "torch/*.py",
    "torch/nn/**/*.py",
    "torch/_[!di]*/**/*.py",
    "torch/_d*/**/*.py",
    "torch/[fu]*/**/*.py",
    "sympy/**/*.py",
    "torch/[!_fnu]*/**/*.py",
    "torch/_i*/**/*.py",
    "triton/**/*.py",
    "transformers/*.py",
    "transformers/[!m]*/**/*.py",
    "huggingface_hub/**/*.py",
    "networkx/**/*.py",
    "scipy/**/*.py",
    "sklearn/**/*.py",
    "pandas/**/*.py",
)
_NEVER_IMPORTED = {"tests", "_internal", "benchmarks"}


def compile_in_parallel(cache: Path, cores: int) -> list[int]:
    """Begin to fill `cache`, from which this process then imports. Returns the helpers' ids."""
    spec = importlib.util.find_spec("torch")
    if cores < 2 or sys.pycache_prefix or not (spec and spec.origin):
        return []
    packages = Path(spec.origin).parents[1]
    witness = packages / _WITNESS
    will_be_kept = not sys.dont_write_bytecode and os.access(witness.parent, os.W_OK)
    if will_be_kept or os.path.exists(importlib.util.cache_from_source(str(witness))):
        return []
    sys.pycache_prefix, sys.dont_write_bytecode = str(cache), False
    helpers = []
    for number in range(cores - 1):
        if not (pid := os.fork()):
            try:
                _compile_share(packages, number, cores - 1)
            finally:
                os._exit(0)
        helpers.append(pid)
    return helpers


def _compile_share(packages: Path, number: int, helpers: int) -> None:
    os.nice(10)
    for pattern in _FOLDERS:
        for path in sorted(packages.glob(pattern))[number::helpers]:
            if _NEVER_IMPORTED.isdisjoint(path.parts[len(packages.parts) + 1 :]):
                compileall.compile_file(path, quiet=2)
