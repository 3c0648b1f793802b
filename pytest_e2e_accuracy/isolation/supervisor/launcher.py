"""Starts the supervisor's children, from the fork server or afresh, and kills strays."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_e2e_accuracy.isolation.channel import Channel, Message
from pytest_e2e_accuracy.isolation.child import fork_server
from pytest_e2e_accuracy.isolation.child.watch import Child, spawn_is_forced
from pytest_e2e_accuracy.isolation.job import Job
from pytest_e2e_accuracy.isolation.system import processes
from pytest_e2e_accuracy.isolation.system.scratch import Scratch, cache_variables

_TIME_TO_PRELOAD = 600.0
_TIME_TO_FORK = 30.0
_FORK_SERVER_STARTS = 2

_DEFAULT_ENVIRON = {
    # Threads that spin while they wait make a case many times slower once others share the cores.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Huge pages for large tensors. A copy to the host is otherwise mostly page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
}


class ForkServerError(OSError):
    pass


class Launcher:
    def __init__(self, scratch: Scratch) -> None:
        self.forks = processes.adopt_orphans() and not spawn_is_forced()
        self._scratch = scratch
        self._server: _ForkServer | None = None
        self._server_lock = threading.Lock()
        # Held from a process's start until it is listed, or it would be taken for an orphan.
        self._family_lock = threading.Lock()
        self._family: set[int] = set()

    @contextlib.contextmanager
    def child(self, job: Job, *, spawn: bool = False) -> Iterator[Child]:
        child = self._fork(job) if self.forks and not spawn else self._spawn(job)
        try:
            yield child
        finally:
            child.close()
            with self._family_lock:
                self._family.discard(child.pid)
                processes.kill_children(spare=self._family)

    def stop_forking(self) -> None:
        with self._server_lock:
            self.forks = False
            self._stop_server()

    def close(self) -> None:
        """Kill everything. The lock is kept, so that nothing more can start."""
        self._family_lock.acquire(timeout=1)
        for pid in list(self._family):
            processes.send_signal(-pid)
        processes.kill_children()

    def _spawn(self, job: Job) -> Child:
        with contextlib.ExitStack() as on_error, self._family_lock:
            child = Child()
            on_error.callback(child.close)
            child.spawn({**_DEFAULT_ENVIRON, **os.environ, **job.environ})
            self._family.add(child.pid)
            on_error.pop_all()
        return child

    def _fork(self, job: Job) -> Child:
        with self._server_lock:
            for _ in range(_FORK_SERVER_STARTS):
                server = self._server or self._start_server()
                if server.preload(job.preload):
                    child = Child()
                    with self._family_lock:
                        if reply := server.ask({"fork": True}, _TIME_TO_FORK, child.far_ends):
                            child.started(reply["pid"])
                            self._family.add(child.pid)
                            return child
                    child.close()
                last_words = server.last_words()
                self._stop_server()
        raise ForkServerError(f"the fork server died or hung: {last_words}")

    def _start_server(self) -> _ForkServer:
        with self._family_lock:
            self._server = _ForkServer(self._scratch)
            self._family.add(self._server.process.pid)
        return self._server

    def _stop_server(self) -> None:
        if server := self._server:
            self._server = None
            server.stop()
            with self._family_lock:
                self._family.discard(server.process.pid)


class _ForkServer:
    def __init__(self, scratch: Scratch) -> None:
        # A folder for each start: the last server may have died in the middle of a file.
        folder = scratch.new_folder("fork-server")
        self._log = folder / "log.txt"
        self._preloaded: list[tuple[str, list[Any]]] = []
        own = {"TMPDIR": str(scratch.shared_temp), **cache_variables(folder)}
        environ = {**_DEFAULT_ENVIRON, **os.environ, **own}
        near, far = socket.socketpair()
        self._channel = Channel(near)
        far_lifeline, self._lifeline = os.pipe()
        with far, open(far_lifeline, "rb"), self._log.open("wb") as log:
            descriptors = [far.fileno(), far_lifeline]
            self.process = processes.start_module(
                fork_server.__name__, descriptors, environ, log.fileno()
            )

    def preload(self, calls: list[tuple[str, list[Any]]]) -> bool:
        for call in calls:
            if call not in self._preloaded:
                if not self.ask({"preload": call}, _TIME_TO_PRELOAD):
                    return False
                self._preloaded.append(call)
        return True

    def ask(self, request: Message, timeout: float, fds: Sequence[int] = ()) -> Message | None:
        self._channel.send(request, fds)
        return self._channel.receive(timeout)

    def last_words(self) -> str:
        with contextlib.suppress(OSError, IndexError):
            return self._log.read_text(errors="replace").strip().splitlines()[-1]
        return "it printed nothing"

    def stop(self) -> None:
        processes.send_signal(-self.process.pid)
        self.process.wait()
        self._channel.close()
        os.close(self._lifeline)
        shutil.rmtree(self._log.parent, ignore_errors=True)
