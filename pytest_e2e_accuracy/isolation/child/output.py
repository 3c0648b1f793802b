"""A child's output: all of it in a file, within reason, and its last lines in memory."""

from __future__ import annotations

import contextlib
import re
from collections import deque
from pathlib import Path

_KEPT_AT_EACH_END = 16 * 2**20
_TAIL_BYTES = 2**16
_TAIL_LINES = 60
_LINE_LENGTH = 400

_PACKAGE = re.escape(str(Path(__file__).parents[2]))
_OUR_FRAME = re.compile(rf'\s+File "({_PACKAGE}/|<frozen ).*", line \d+ in |Extension modules: ')


class Log:
    def __init__(self, path: str | None, kept_at_each_end: int = _KEPT_AT_EACH_END) -> None:
        self._path = path
        self._kept = kept_at_each_end
        self._total = 0
        self._held: deque[bytes] = deque()
        self._held_size = 0
        self._tail = b""
        self._append(b"")

    def write(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        room = max(0, self._kept - self._total)
        self._total += len(data)
        if room:
            self._append(data[:room])
        if rest := data[room:]:
            self._held.append(rest)
            self._held_size += len(rest)
            while self._held_size - len(self._held[0]) >= self._kept:
                self._held_size -= len(self._held.popleft())

    def close(self) -> None:
        left_out = self._total - self._kept - self._held_size
        gap = f"\n[{left_out:,} bytes of output left out]\n".encode() if left_out > 0 else b""
        self._append(gap + b"".join(self._held))

    def tail(self) -> str:
        """The last lines, without our own frames in a dump of the stack."""
        lines = self._tail.decode(errors="replace").splitlines()
        lines = [line[-_LINE_LENGTH:] for line in lines if not _OUR_FRAME.match(line)]
        # A dump has the innermost frame first, and its cause just before.
        dump = next((n for n, line in enumerate(lines) if is_stack_dump(line)), len(lines))
        stack = lines[dump : dump + _TAIL_LINES // 2]
        return "\n".join(lines[:dump][len(stack) - _TAIL_LINES :] + stack).strip("\n")

    def _append(self, data: bytes) -> None:
        if self._path is not None:
            # A full disk costs the log, not the result.
            with contextlib.suppress(OSError), open(self._path, "ab") as file:
                file.write(data)


def is_stack_dump(line: str) -> bool:
    """Whether faulthandler's output starts on this line."""
    return "Fatal Python error: " in line or line.endswith("(most recent call first):")
