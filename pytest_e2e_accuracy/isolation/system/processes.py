"""The operating system's side of keeping a tree of processes in hand."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import psutil

from pytest_e2e_accuracy.isolation.system.cgroups import counter

_PR_SET_CHILD_SUBREAPER = 36
_ORPHAN_PATIENCE = 2.0
# As `-P -m` does from Python 3.11: a file in the working folder must not stand in for a module.
_RUN_MODULE = (
    "import sys; sys.path = [entry for entry in sys.path if entry]; import runpy;"
    " runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def start_module(
    module: str, descriptors: Sequence[int], environ: Mapping[str, str], output: int
) -> subprocess.Popen[bytes]:
    """Run a module of ours in its own session, with the descriptors' numbers as arguments."""
    return subprocess.Popen(
        [sys.executable, "-u", "-c", _RUN_MODULE, module, *map(str, descriptors)],
        env={**environ, "PYTHONPATH": os.pathsep.join(import_path())},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=descriptors,
        start_new_session=True,
    )


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def inherited_descriptors() -> list[int]:
    """The other end of `start_module`."""
    descriptors = [int(argument) for argument in sys.argv[1:]]
    del sys.argv[1:]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors


def adopt_orphans() -> bool:
    """Become the parent of every descendant that loses its own. Only Linux can."""
    if sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


def leave_a_keeper(descriptors_to_close: Sequence[int]) -> None:
    """Go on in a child. This process stays behind, to kill whatever that child leaves running.

    A process that is killed cannot clear up, and `die_with` reaches only one process group.
    """
    if not adopt_orphans() or not (pid := os.fork()):
        return
    try:
        for descriptor in descriptors_to_close:
            os.close(descriptor)
        os.waitpid(pid, 0)
        kill_children()
    finally:
        os._exit(0)


def die_with(lifeline: int) -> None:
    """Have the kernel kill our process group when the pipe's other end closes.

    No thread or handler of ours has to run, so it also ends a process that is stuck in a driver.
    """
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        # Without F_SETSIG the signal is SIGIO, which is fatal too unless it is handled.
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        if hasattr(fcntl, "F_SETSIG"):
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    os.set_blocking(lifeline, False)
    with contextlib.suppress(BlockingIOError):
        if not os.read(lifeline, 1):
            os._exit(1)


def volunteer_for_oom_killer() -> None:
    """When memory runs out, the kernel should take a case and not pytest."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def oom_kills() -> int:
    return counter(Path("/proc/vmstat"), "oom_kill")


def send_signal(pid: int, number: int = signal.SIGKILL) -> bool:
    """Whether anyone was there. A negative `pid` names a process group."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def forks_of(pid: int) -> list[int]:
    """Its descendants that still run the same program, such as the ranks of a distributed case."""
    forks = []
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        for descendant in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if descendant.cmdline() == process.cmdline():
                    forks.append(descendant.pid)
    return forks


def kill_children(spare: Collection[int] = ()) -> None:
    """Kill and reap our children, then the orphans that this brings us, and so on."""
    deadline = time.monotonic() + _ORPHAN_PATIENCE
    while time.monotonic() < deadline:
        pids = [child.pid for child in psutil.Process().children() if child.pid not in spare]
        if not pids:
            return
        for pid in pids:
            send_signal(pid)
        time.sleep(0.005)
        for pid in pids:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
