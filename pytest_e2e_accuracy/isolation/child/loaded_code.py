"""Which code this process has imported, so that a resumed run can tell whether it has changed."""

from __future__ import annotations

import os
import sys
from types import ModuleType

_GENERATED_UNDER = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def loaded_code() -> dict[str, str]:
    """The file of each outermost module or package, but for Python's own and generated ones."""
    files = {
        name: os.path.abspath(file)
        for name, module in list(sys.modules.items())
        # Not `getattr`, which wakes a lazy module.
        if issubclass(type(module), ModuleType)
        if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str)
    }
    folders = filter(None, map(os.environ.get, _GENERATED_UNDER))
    generated = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
    python = os.path.dirname(os.__file__)
    return {
        name: file
        for name, file in files.items()
        if not any(name[:end] in files for end, letter in enumerate(name) if letter == ".")
        if not (name in sys.stdlib_module_names and file.startswith(python))
        if not name.startswith("__") and not file.startswith(generated) and os.path.exists(file)
    }
