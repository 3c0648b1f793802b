"""A client's link to its machine's supervisor, which it starts if there is none."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.channel import Channel, Message
from pytest_e2e_accuracy.isolation.system import processes
from pytest_e2e_accuracy.isolation.system.limits import Limits
from pytest_e2e_accuracy.isolation.system.scratch import SCRATCH_VARIABLE, Scratch

_SUPERVISOR = "pytest_e2e_accuracy.isolation.supervisor.server"
_TIME_TO_ATTACH = 120.0
_TIME_TO_CLOSE = 3.0
_MOST_STARTS = 3


class RunStopped(KeyboardInterrupt):
    """The run's owner has gone. An interrupt, so that a worker stops too and reports nothing."""


class SupervisorLostError(Exception):
    """It died before it answered. The next request starts another."""


class Connection:
    def __init__(self, scratch: Scratch, limits: Limits, *, owner: bool) -> None:
        self.scratch = scratch
        self.supervisor_pid = 0
        name = uuid.uuid4().hex
        self.folder = scratch.client_folder(name)
        self._greeting = {
            "kind": "attach",
            "client": name,
            "owner": owner,
            "limits": limits.to_json(),
        }
        self._owner = owner
        self._stopped = False
        self._lock = threading.Lock()
        self._held = self._attach()

    def tell(self, message: Message) -> None:
        self.ensure_attached()
        self._held.send(message)

    def ask(self, request: Message, on_event: Callable[[Message], None] | None = None) -> Message:
        self.ensure_attached()
        if channel := self._connect():
            with channel.socket:
                channel.send(request)
                while message := channel.receive():
                    if "reply" in message:
                        return dict(message["reply"])
                    if on_event:
                        on_event(message)
        with self._lock:
            self._listen(timeout=1.0)
        raise SupervisorLostError

    def peek(self, request: Message, patience: float = 1.0) -> Message | None:
        """As `ask`, for what is not worth starting a supervisor or waiting for one."""
        with contextlib.suppress(OSError):
            if channel := self._connect():
                with channel.socket:
                    channel.send(request)
                    return (channel.receive(patience) or {}).get("reply")
        return None

    def ensure_attached(self) -> None:
        with self._lock:
            self._listen(timeout=0)
            if self._held.ended:
                self._held.close()
                self._held = self._attach()

    def hang_up(self) -> None:
        self._stopped = True
        with contextlib.suppress(OSError):
            self._held.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.hang_up()
        while self._held.receive(_TIME_TO_CLOSE):
            pass
        self._held.close()
        if self._owner:
            self.scratch.remove_if_unused()

    def _listen(self, timeout: float) -> None:
        # All that a supervisor ever says on this connection is that the run is over.
        self._stopped = self._stopped or self._held.receive(timeout) is not None
        if self._stopped:
            raise RunStopped("the run has been stopped")

    def _attach(self) -> Channel:
        deadline = time.monotonic() + _TIME_TO_ATTACH
        starts = 0
        while starts < _MOST_STARTS and time.monotonic() < deadline:
            try:
                self.scratch.create()
                channel = self._connect()
                if channel is None and (channel := self._start_supervisor()):
                    starts += 1
            except OSError as error:
                # A supervisor that is closing may just have removed the folder.
                if (
                    not isinstance(error, FileNotFoundError)
                    or not self.scratch.root.parent.exists()
                ):
                    raise InputError(f"cannot work in {self.scratch.root}: {error}") from error
                channel = None
            if channel:
                channel.send(self._greeting)
                if reply := channel.receive(_TIME_TO_ATTACH):
                    self.supervisor_pid = reply["pid"]
                    return channel
                channel.close()
            time.sleep(0.02)
        log = self.scratch.log.read_text(errors="replace") if self.scratch.log.exists() else ""
        self.scratch.remove_if_unused()
        raise InputError(f"the process that supervises the cases does not start\n{log}".strip())

    def _connect(self) -> Channel | None:
        connection = socket.socket(socket.AF_UNIX)
        try:
            with self.scratch.socket_address() as address:
                connection.connect(address)
        except (FileNotFoundError, ConnectionError):
            connection.close()
            return None
        return Channel(connection)

    def _start_supervisor(self) -> Channel | None:
        """None if another process is doing so."""
        lock = self.scratch.try_lock()
        if lock is None:
            return None
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, lock)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            address = stack.enter_context(self.scratch.socket_address())
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            # Connected first, so that the supervisor sees us go however early we die.
            channel = self._connect()
            log = stack.enter_context(self.scratch.log.open("ab"))
            environ = {**os.environ, SCRATCH_VARIABLE: str(self.scratch.root)}
            descriptors = [listener.fileno(), lock]
            process = processes.start_module(_SUPERVISOR, descriptors, environ, log.fileno())
        threading.Thread(target=process.wait, daemon=True).start()
        return channel
