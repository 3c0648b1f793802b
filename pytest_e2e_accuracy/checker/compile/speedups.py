"""Makes CPython run a compiler faster. Neither changes what the compiler does."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def on_a_roomy_stack(work: Callable[[], T]) -> T:
    """CPython maps its frames 16 KiB at a time, and unmaps a piece as soon as it is empty.

    A compiler recurses across those seams all the time, which costs it a quarter of its time. This
    frame is so large that its own piece has a megabyte to spare for the frames above it.
    """
    return work()


on_a_roomy_stack.__code__ = on_a_roomy_stack.__code__.replace(co_stacksize=2**17)


@contextmanager
def collector_paused(*, for_good: bool = False) -> Iterator[None]:
    """A compiler makes millions of objects, and keeps most of them until it is done.

    With `for_good`, which suits a process that ends soon, no later collection visits them either.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if for_good:
            gc.freeze()
        if was_enabled:
            gc.enable()
