"""A process that pays for imports once, and forks a fresh child for each job."""

from __future__ import annotations

import gc
import os
import pkgutil
import socket
import tempfile
import traceback
from pathlib import Path
from typing import Any

from pytest_e2e_accuracy.isolation.channel import Channel
from pytest_e2e_accuracy.isolation.child import bytecode, life
from pytest_e2e_accuracy.isolation.system import processes
from pytest_e2e_accuracy.isolation.system.limits import usable_cores


def serve(control: int, lifeline: int) -> None:
    processes.die_with(lifeline)
    supervisor = Channel(socket.socket(fileno=control))
    helpers = bytecode.compile_in_parallel(Path(tempfile.gettempdir(), "bytecode"), usable_cores())
    while request := supervisor.receive():
        if "preload" in request:
            _preload(*request["preload"])
            supervisor.send({"done": True})
        else:
            while helpers:  # What they have yet to compile was not needed.
                processes.send_signal(helpers[-1])
                os.waitpid(helpers.pop(), 0)
            supervisor.send({"pid": _fork(supervisor, lifeline)})
            while supervisor.descriptors:
                os.close(supervisor.descriptors.pop())
    os._exit(0)


def _preload(call: str, arguments: list[Any]) -> None:
    # Imports make many objects and little garbage.
    gc.disable()
    try:
        pkgutil.resolve_name(call)(*arguments)
    except Exception:
        # Only time is lost: a child that needs the same thing reports the error as its own.
        traceback.print_exc()
    # The children's collections then skip these objects, and their pages stay shared.
    gc.freeze()
    gc.enable()


def _fork(supervisor: Channel, lifeline: int) -> int:
    """Fork twice, so that the supervisor adopts the child, and our death costs it nothing."""
    reader, writer = os.pipe()
    if not (middle := os.fork()):
        try:
            if not (pid := os.fork()):
                supervisor.close()
                for descriptor in (reader, writer, lifeline):
                    os.close(descriptor)
                life.live(*supervisor.descriptors)
            os.write(writer, str(pid).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(middle, 0)
    with open(reader, "rb", buffering=0) as pipe:
        return int(pipe.read(32))


if __name__ == "__main__":
    serve(*processes.inherited_descriptors())
