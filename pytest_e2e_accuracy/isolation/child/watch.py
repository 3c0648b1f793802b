"""The parent's side of one child: start it, listen to it, time it and clear up after it."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pytest_e2e_accuracy.isolation.channel import Channel, Message, readable
from pytest_e2e_accuracy.isolation.child import life
from pytest_e2e_accuracy.isolation.child.output import Log
from pytest_e2e_accuracy.isolation.job import Ending, Job
from pytest_e2e_accuracy.isolation.system import processes

SPAWN_VARIABLE = "E2E_ACCURACY_SPAWN"

# Exits are polled for: a pipe's end says nothing while a grandchild holds it open.
_POLL = 0.1
_POLL_WHILE_EXITING = 0.005
_TIME_TO_DUMP_STACKS = 0.3
_MOST_DUMPS = 9
_TIME_TO_EXIT = 10.0
_PIPE_CHUNK = 2**16
_REQUESTS = ("admit", "reserve")
"""The child waits for the answer, and its clock stands still."""


def spawn_is_forced() -> bool:
    return os.environ.get(SPAWN_VARIABLE, "0") not in ("", "0")


class Child:
    """Made before the process, which is started with the descriptors in `far_ends`."""

    def __init__(self) -> None:
        near, far = socket.socketpair()
        self.channel = Channel(near)
        self._output, far_output = os.pipe()
        far_lifeline, self._lifeline = os.pipe()
        self.far_ends = [far.detach(), far_output, far_lifeline]
        self.pid = 0
        self._spawned: subprocess.Popen[bytes] | None = None
        self._exit: dict[str, Any] | None = None

    def spawn(self, environ: Mapping[str, str]) -> None:
        environ = {**environ, SPAWN_VARIABLE: "1"}
        output = self.far_ends[1]
        self._spawned = processes.start_module(life.__name__, self.far_ends, environ, output)
        self.started(self._spawned.pid)

    def fork(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        if not (pid := os.fork()):
            self._close_near_ends()
            life.live(*self.far_ends)
        self.started(pid)

    def started(self, pid: int) -> None:
        self.pid = pid
        self._close_far_ends()

    def watch(
        self,
        job: Job,
        on_message: Callable[[Message], None],
        on_output: Callable[[bytes], None] | None = None,
        client: Channel | None = None,
    ) -> Ending:
        """Give it the job and see it to its end, which comes early if `client` hangs up."""
        watch = _Watch(self.channel, self._output, job, on_message, on_output)
        try:
            self.channel.send(vars(job))
            while not self._has_exited() and not watch.overdue():
                if not watch.listen(client):
                    break
            if self._exit is None and watch.overdue() and not watch.answered:
                watch.time_out()
                # In turn, since they share one log.
                for pid in [self.pid, *processes.forks_of(self.pid)][:_MOST_DUMPS]:
                    processes.send_signal(pid, life.DUMP_STACKS)
                    watch.listen_for(_TIME_TO_DUMP_STACKS)
        finally:
            left_processes = self._kill()
        return replace(watch.finish(), **(self._exit or {}), left_processes=left_processes)

    def close(self) -> None:
        self._close_far_ends()
        self._close_near_ends()

    def _has_exited(self) -> bool:
        if self._exit is None:
            try:
                pid, status, usage = os.wait4(self.pid, os.WNOHANG)
            except ChildProcessError:  # The supervisor is closing, and has reaped it.
                self._exit = {}
                return True
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self._exit = {"signal": -code} if code < 0 else {"exit_code": code}
                unit = 1 if sys.platform == "darwin" else 1024
                self._exit["peak_memory"] = usage.ru_maxrss * unit
                self._exit["cpu_seconds"] = usage.ru_utime + usage.ru_stime
                if self._spawned:
                    self._spawned.returncode = code
        return self._exit is not None

    def _kill(self) -> bool:
        """Whether its process group had other members."""
        if not self._has_exited():
            processes.send_signal(self.pid)
        # A process that is stuck in a driver may never die.
        deadline = time.monotonic() + _TIME_TO_EXIT
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(_POLL_WHILE_EXITING)
        return processes.send_signal(-self.pid)

    def _close_far_ends(self) -> None:
        while self.far_ends:
            os.close(self.far_ends.pop())

    def _close_near_ends(self) -> None:
        self.channel.close()
        os.close(self._output)
        os.close(self._lifeline)


class _Watch:
    """Turns what a child says and prints into an `Ending`, and keeps its clock."""

    def __init__(
        self,
        channel: Channel,
        output: int,
        job: Job,
        on_message: Callable[[Message], None],
        on_output: Callable[[bytes], None] | None,
    ) -> None:
        self._channel = channel
        self._output: int | None = output
        self._on_message = on_message
        self._on_output = on_output
        self._log = Log(job.log)
        self._ending = Ending()
        self._limit = job.timeout
        self._began = time.monotonic()
        self._waited = 0.0
        self._waiting_since: float | None = None
        self.answered = False

    def overdue(self) -> bool:
        return self._seconds() > self._limit

    def time_out(self) -> None:
        self._ending = replace(self._ending, timed_out=True, seconds=self._seconds())

    def listen(self, client: Channel | None = None) -> bool:
        """Deal with what comes in the next moment. False if the client has gone."""
        sources = [] if self._output is None else [self._output]
        sources += [each.fileno() for each in (self._channel, client) if each and not each.ended]
        ready = readable(sources, _POLL_WHILE_EXITING if self._channel.ended else _POLL)
        if self._output in ready:
            self._read_output()
        while message := self._channel.receive(timeout=0):
            self._handle(message)
        return client is None or client.fileno() not in ready

    def listen_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.listen()

    def finish(self) -> Ending:
        while message := self._channel.receive(timeout=0):
            if message["kind"] not in _REQUESTS:
                self._handle(message)
        # Bounded, since a grandchild that left the process group may still be printing.
        for _ in range(32):
            if self._output is not None and readable([self._output], 0):
                self._read_output()
        self._log.close()
        return replace(
            self._ending,
            output_tail=self._log.tail(),
            seconds=self._ending.seconds or self._seconds(),
            waiting=time.monotonic() - self._began - self._seconds(),
        )

    def _seconds(self) -> float:
        return (self._waiting_since or time.monotonic()) - self._began - self._waited

    def _read_output(self) -> None:
        assert self._output is not None
        data = os.read(self._output, _PIPE_CHUNK)
        if not data:
            self._output = None
        self._log.write(data)
        if data and self._on_output:
            self._on_output(data)

    def _handle(self, message: Message) -> None:
        if self._ending.timed_out:
            return
        match message["kind"]:
            case "phase":
                self._ending = replace(self._ending, phase=message["phase"], size=message["size"])
            case "offer":
                remedies = [*self._ending.remedies, message["remedy"]]
                self._ending = replace(self._ending, remedies=remedies)
            case kind if kind in _REQUESTS:
                self._waiting_since = time.monotonic()
            case "resumed" if self._waiting_since:
                self._waited += time.monotonic() - self._waiting_since
                self._waiting_since = None
            case "value":
                self._answer(returned=True, value=message["value"])
            case "error":
                self._answer(error=message["error"])
        self._on_message(message)

    def _answer(self, **fields: Any) -> None:
        self._ending = replace(self._ending, **fields)
        self.answered = True
        self._limit = self._seconds() + _TIME_TO_EXIT
