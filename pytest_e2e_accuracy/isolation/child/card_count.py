"""Lets libraries ask for XPUs as they are imported, without spoiling this process for forks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import torch


@contextmanager
def counted_elsewhere() -> Iterator[None]:
    """Counting may start the runtime. The answer must be true, since transformers keeps it."""
    real, pid = torch.xpu.device_count, os.getpid()

    def count() -> int:  # A module may keep this function, for the children.
        return _in_a_fork(real) if os.getpid() == pid else real()

    with mock.patch.object(torch.xpu, "device_count", count):
        yield


@functools.cache
def _in_a_fork(count: Callable[[], int]) -> int:
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writer, str(count()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader, "rb", buffering=0) as pipe:
        return int(pipe.read(32))
