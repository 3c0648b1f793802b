"""Runs commands in a clean place, and measures them with every process that they start."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_e2e_accuracy.isolation.system import processes
from pytest_e2e_accuracy.isolation.system.limits import usable_cores, usable_memory
from pytest_e2e_accuracy.isolation.system.scratch import cache_variables

PYTEST = (sys.executable, "-m", "pytest", "-p", "pytest_e2e_accuracy.plugin")


class Room:
    """A folder to work in, with an empty compile cache and an empty TMPDIR."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.temp = folder / "tmp"
        self.temp.mkdir()
        self.environ = {**os.environ, "TMPDIR": str(self.temp), **cache_variables(folder)}
        # The commands run elsewhere, so a relative path would lead nowhere.
        if path := os.environ.get("PYTHONPATH"):
            entries = map(os.path.abspath, path.split(os.pathsep))
            self.environ["PYTHONPATH"] = os.pathsep.join(entries)

    def start(self, command: Sequence[str], *, quiet: bool = False) -> subprocess.Popen[bytes]:
        output = subprocess.DEVNULL if quiet else sys.stderr
        return subprocess.Popen(command, cwd=self.folder, env=self.environ, stdout=output)

    def run(self, command: Sequence[str], limit: float | None = None, quiet: bool = False) -> int:
        """The exit code. Past `limit` seconds the command is interrupted."""
        process = self.start(command, quiet=quiet)
        try:
            return process.wait(limit)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()
            return -signal.SIGINT


@contextlib.contextmanager
def clean_room() -> Iterator[Room]:
    with tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True) as folder:
        yield Room(Path(folder))


@contextlib.contextmanager
def metered() -> Iterator[dict[str, float]]:
    """Fills in the figures as the block ends. Memory is the whole machine's, so keep it quiet."""
    processes.adopt_orphans()  # An orphan's CPU time counts only if we reap it.
    figures = {"cores": usable_cores(), "peak_host_bytes": 0.0, "peak_card_bytes": 0.0}
    free, done = usable_memory(), threading.Event()

    def sample() -> None:
        while not done.wait(1.0):
            figures["peak_host_bytes"] = max(figures["peak_host_bytes"], free - usable_memory())
            figures["peak_card_bytes"] = max(figures["peak_card_bytes"], _card_bytes_in_use())

    sampler = threading.Thread(target=sample)
    sampler.start()
    began, cpu = time.monotonic(), _cpu_seconds()
    try:
        yield figures
    finally:
        figures["seconds"] = time.monotonic() - began
        done.set()
        sampler.join()
        processes.kill_children()
        figures["cpu_seconds"] = _cpu_seconds() - cpu


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _card_bytes_in_use() -> int:
    """On the fullest NVIDIA card; 0 for other makes."""
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    words = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return max((int(word) for word in words if word.isdigit()), default=0) * 2**20
