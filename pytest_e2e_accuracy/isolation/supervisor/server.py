"""The one process of a run, on each machine, that starts and kills the children.

A client holds one connection for as long as it is attached, and opens another for each request.
"""

from __future__ import annotations

import codecs
import os
import shutil
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.channel import Channel, Message, readable
from pytest_e2e_accuracy.isolation.job import Job
from pytest_e2e_accuracy.isolation.supervisor.dispatcher import Dispatcher
from pytest_e2e_accuracy.isolation.supervisor.prober import Prober
from pytest_e2e_accuracy.isolation.system import processes
from pytest_e2e_accuracy.isolation.system.limits import Limits
from pytest_e2e_accuracy.isolation.system.scratch import SCRATCH_VARIABLE, Scratch


class Supervisor:
    def __init__(self, scratch: Scratch, limits: Limits) -> None:
        scratch.remove_leftovers()
        self._scratch = scratch
        self._dispatcher = Dispatcher(scratch, limits)
        self._prober = Prober(self._dispatcher)
        self._attached: set[Channel] = set()
        self._lock = threading.Lock()
        self._closing = False
        self._woken, self._wake = os.pipe()

    def serve(self, listener: socket.socket, first: Channel, greeting: Message) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._close())
        _in_thread(partial(self._hold, first, greeting))
        _in_thread(self._scratch.remove_abandoned_siblings)
        try:
            while self._woken not in readable([listener.fileno(), self._woken], None):
                _in_thread(partial(self._answer, Channel(listener.accept()[0])))
        finally:
            self._closing = True
            self._dispatcher.launcher.close()

    def _close(self) -> None:
        self._closing = True
        os.write(self._wake, b".")

    def _answer(self, client: Channel) -> None:
        with client.socket:
            request = client.receive()
            if request and request["kind"] == "attach":
                self._hold(client, request)
            elif request:
                reply = self._reply_to(request, client)
                if self._closing:  # The job was killed by us, which is no result.
                    threading.Event().wait()
                client.send({"reply": reply})

    def _hold(self, client: Channel, greeting: Message) -> None:
        with self._lock:
            if self._closing:
                return
            self._attached.add(client)
            client.send({"pid": os.getpid()})
        while message := client.receive():
            self._dispatcher.expect(message["unfinished"])
        with self._lock:
            self._attached.remove(client)
            if greeting["owner"] or not self._attached:
                for other in self._attached:
                    other.send({"stopped": True})
                self._close()
        shutil.rmtree(self._scratch.client_folder(greeting["client"]), ignore_errors=True)
        if self._closing:  # The client waits for this connection's end, to know that all is gone.
            threading.Event().wait()

    def _reply_to(self, request: Message, client: Channel) -> Message:
        if request["kind"] == "load":
            return vars(self._dispatcher.load())
        job = Job(**request["job"])
        if request["kind"] == "probe":
            return self._prober.report(Case.from_json(request["case"]), job)
        if request["kind"] == "check_card":
            return self._prober.check_card(request["card"], job)
        if request["kind"] == "ask_once":
            return self._prober.ask_once(job.call, job, request["spawn"])
        ticket = self._dispatcher.ticket(dict(request["cards"]))
        ticket.alone = request["alone"]
        ending, circumstances = self._dispatcher.run(
            job,
            ticket,
            client,
            case=request["case"] and Case.from_json(request["case"]),
            fresh_cache=request["fresh_cache"],
            on_output=_forwarder(client) if request["stream"] else None,
        )
        return {"ending": vars(ending), "circumstances": vars(circumstances)}


def _forwarder(client: Channel) -> Callable[[bytes], None]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return lambda data: client.send({"output": decoder.decode(data)})


def _in_thread(function: Callable[[], None]) -> None:
    threading.Thread(target=function, daemon=True).start()


def main() -> None:
    # The second descriptor locks the scratch folder, for as long as it is open.
    listening, _ = processes.inherited_descriptors()
    # The keeper shares the lock, so no successor starts before it has cleared up.
    processes.leave_a_keeper([listening])
    scratch = Scratch(Path(os.environ.pop(SCRATCH_VARIABLE)))
    listener = socket.socket(fileno=listening)
    # For every descendant: without it, merely asking whether CUDA is there spoils it for forks.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    first = Channel(listener.accept()[0])
    if greeting := first.receive():
        Supervisor(scratch, Limits(**greeting["limits"])).serve(listener, first, greeting)
    scratch.remove()
    os._exit(0)


if __name__ == "__main__":
    main()
