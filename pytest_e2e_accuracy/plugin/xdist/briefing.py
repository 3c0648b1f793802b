"""What the controller and an xdist worker tell each other before the first case."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_e2e_accuracy.isolation.client.machine import Probe
from pytest_e2e_accuracy.isolation.system.limits import Limits
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.plugin.xdist.last_failed import LastFailed

LIFELINE = "e2e_lifeline"
"""The key in `workerinput` of a channel: the worker greets on it, and stops when it closes."""


@dataclass(frozen=True)
class Briefing:
    """All that a worker needs, since it may see none of the controller's files."""

    spec: RunSpec
    finished: frozenset[str]
    run_id: str
    limits: Limits
    root: Path
    """The controller's folder of evidence."""
    is_remote: bool
    suite_files: dict[str, bytes]
    pytest_options: dict[str, Any]
    last_failed: LastFailed | None
    """For a remote worker."""


@dataclass(frozen=True)
class Greeting:
    """Sent before the worker's collection, so that it is there when that arrives."""

    probe: Probe | None
    error: str
    all_shards: tuple[str, ...]


def suite_files(source: str) -> dict[str, bytes]:
    """The Python files of a suite given as a path, with the `_helpers.py` beside them."""
    if not source:
        return {}
    path = Path(source)
    files = path.glob("*.py") if path.is_dir() else [path, *path.parent.glob("_*.py")]
    return {file.name: file.read_bytes() for file in files if file.is_file()}


def place_suite(source: str, files: dict[str, bytes], folder: Path) -> str:
    """Where a remote worker has the suite: its own copy if that is the same, else in `folder`."""
    if not source or (Path(source).exists() and suite_files(source) == files):
        return source
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    name = Path(source).name
    return str(folder / name if name in files else folder)
