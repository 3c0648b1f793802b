"""The life of a child process, forked or spawned: take one job, run it, answer, exit."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import logging
import os
import pkgutil
import signal
import socket
import sys
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from pytest_e2e_accuracy.isolation.channel import Channel, Message
from pytest_e2e_accuracy.isolation.job import Job
from pytest_e2e_accuracy.isolation.system import processes
from pytest_e2e_accuracy.supervision import Grant, Holding, Supervision

DUMP_STACKS = signal.SIGUSR2


@dataclass
class SharedSupervision(Supervision):
    """Asks the parent, which shares the machine out."""

    parent: Channel = field(kw_only=True)

    def enter_phase(self, phase: str, size: str) -> None:
        self.parent.send({"kind": "phase", "phase": phase, "size": size})

    def offer(self, remedy: str) -> None:
        self.parent.send({"kind": "offer", "remedy": remedy})

    def admit(self, host_bytes: int, card_bytes: int) -> int | None:
        request = {"kind": "admit", "host_bytes": host_bytes, "card_bytes": card_bytes}
        cores: int | None = self._wait_for(request)["cores"]
        return cores

    def reserve(self, wanted: int, least: int, holding: Holding) -> Grant | None:
        request = {"kind": "reserve", "wanted": wanted, "least": least, "holding": holding}
        grant = self._wait_for(request)["grant"]
        return grant and Grant(*grant)

    def release(self, holding: Holding) -> None:
        self.parent.send({"kind": "release", "holding": holding})

    def cores(self) -> int:
        """The share by now. It grows as the run's other cases finish, and never shrinks."""
        self.parent.send({"kind": "cores"})
        return int((self.parent.receive() or {"cores": 1})["cores"])

    def _wait_for(self, request: Message) -> Message:
        self.parent.send(request)
        answer = self.parent.receive()
        if answer is None:
            os._exit(1)
        self.parent.send({"kind": "resumed"})
        return answer


def live(control: int, output: int, lifeline: int, *, forked: bool = True) -> NoReturn:
    """Never returns: a forked child must not unwind into its parent's code."""
    exit_code = 1
    try:
        _detach(control, output, lifeline)
        _work(Channel(socket.socket(fileno=control)), forked)
        exit_code = 0
    except SystemExit as request:
        if isinstance(request.code, int | None):
            exit_code = request.code or 0
        else:
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def _detach(control: int, output: int, lifeline: int) -> None:
    if os.getsid(0) != os.getpid():
        os.setsid()
    for descriptor in (control, lifeline):
        os.set_inheritable(descriptor, False)
    processes.die_with(lifeline)
    processes.adopt_orphans()
    processes.volunteer_for_oom_killer()
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    faulthandler.enable(2)
    faulthandler.register(DUMP_STACKS, 2)


def _work(parent: Channel, forked: bool) -> None:
    message = parent.receive()
    if message is None:
        return
    job = Job(**message)
    pid = os.getpid()
    try:
        _move_in(job)
        supervision = _supervision_of(job, parent, forked)
        answer = {
            "kind": "value",
            "value": pkgutil.resolve_name(job.call)(supervision, **job.arguments),
        }
    except Exception as error:
        traceback.print_exc()
        answer = {"kind": "error", "error": f"{type(error).__name__}: {error}"}
    with contextlib.suppress(OSError, ValueError):
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
    if os.getpid() == pid:  # A model may have forked.
        parent.send(answer)


def _move_in(job: Job) -> None:
    os.environ.update(job.environ)
    tempfile.tempdir = None
    if job.cwd is not None:
        os.chdir(job.cwd)
    if job.path is not None:
        sys.path[:] = job.path
    importlib.invalidate_caches()


def _supervision_of(job: Job, parent: Channel, forked: bool) -> Supervision:
    evidence = job.supervision.get("evidence")
    fields = {**job.supervision, "evidence": evidence and Path(evidence), "may_fork": forked}
    return SharedSupervision(**fields, parent=parent)


if __name__ == "__main__":
    live(*processes.inherited_descriptors(), forked=False)
