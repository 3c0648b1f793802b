"""JSON messages, one a line, over a Unix socket."""

from __future__ import annotations

import contextlib
import json
import select
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

_CHUNK = 2**16
_MOST_DESCRIPTORS = 8


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self.socket = connection
        self.descriptors: list[int] = []
        """Those that came with the messages so far."""
        self.ended = False
        self._partial = bytearray()
        self._messages: deque[Message] = deque()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """A peer that is gone is no error here: the next `receive` tells."""
        data = json.dumps(message).encode() + b"\n"
        with contextlib.suppress(OSError):
            sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
            self.socket.sendall(data[sent:])

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message; None once the peer is gone, or silent for `timeout` seconds."""
        while not self._messages and not self.ended and readable([self.fileno()], timeout):
            self._read()
        return self._messages.popleft() if self._messages else None

    def close(self) -> None:
        self.ended = True
        self.socket.close()

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, _CHUNK, _MOST_DESCRIPTORS)
        except ConnectionError:
            data, descriptors = b"", []
        self.ended = not data
        self.descriptors += descriptors
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            self._messages.extend(json.loads(line) for line in lines)


def readable(descriptors: Sequence[int], timeout: float | None) -> list[int]:
    """Those with data or at their end. `select` would refuse numbers above 1023."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(None if timeout is None else timeout * 1000)]
