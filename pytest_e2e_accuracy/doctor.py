"""`e2e-accuracy doctor`: can this machine run a night? It asks as a run would."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.client.machine import Machine
from pytest_e2e_accuracy.isolation.system import limits
from pytest_e2e_accuracy.supervision import GIB

_LEAST_DISK = GIB


class Item(NamedTuple):
    topic: str
    is_fine: bool
    text: str


def examine(case: Case) -> Iterator[Item]:
    yield _memory()
    yield _disk()
    sys.path.append(os.getcwd())  # For a backend in ./mine.py.
    try:
        with closing(Machine.attach(uuid.uuid4().hex, limits.Limits(), owner=True)) as machine:
            yield from (Item(*item) for item in machine.examine(case))
    except InputError as error:
        yield Item("torch", False, str(error).strip())


def _memory() -> Item:
    free, least = limits.usable_memory(), limits.MEMORY_OF_A_WORKER
    text = f"{free / GIB:.1f} GiB free"
    if free < least:
        return Item("memory", False, f"{text}, and one case needs {least // GIB}: free some")
    workers = f"{limits.worker_count()} of {limits.usable_cores()} cores"
    return Item("memory", True, f"{text}, enough for {workers}")


def _disk() -> Item:
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    text = f"{free / GIB:.1f} GiB free in {folder}"
    if free < _LEAST_DISK:
        return Item("disk", False, f"{text}, and kernels need 1: free some, or set TMPDIR")
    return Item("disk", True, text)
