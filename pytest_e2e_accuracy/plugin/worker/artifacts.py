"""The folder of evidence: a subfolder for each category, model and attempt."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.system.locks import try_lock


def case_folder(root: Path, case: Case) -> Path:
    return root / _safe(case.category) / _safe(case.model)


def clear(root: Path, case: Case) -> None:
    """Remove what an earlier run left of this case. Other cases' evidence stays."""
    shutil.rmtree(case_folder(root, case), ignore_errors=True)


@contextmanager
def claim(folder: Path, run_id: str, cases: Iterable[Case]) -> Iterator[Path]:
    """The root for this run: `folder`, or a subfolder of it while another run is using it."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = None
    with suppress(OSError):  # On some file systems we cannot tell, and keep out of the way.
        lock = try_lock(folder)
    root = folder / f"run-{run_id}" if lock is None else folder
    try:
        yield root
    finally:
        ours = [case_folder(root, case) for case in cases]
        ours += {path.parent for path in ours}
        if created or root != folder:
            ours.append(root)
        for path in ours:
            with suppress(OSError):
                path.rmdir()  # Only the empty ones go.
        if lock is not None:
            os.close(lock)


def _safe(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_.+-]|^[.-]", "_", name)[:100]
    if safe == name:
        return name
    return f"{safe}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
