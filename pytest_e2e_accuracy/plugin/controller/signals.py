"""Signals end a run as Ctrl-C does, and do not cut its reports short."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import pytest

_ENDING = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def as_interrupts() -> Iterator[None]:
    """SIGTERM and SIGHUP raise KeyboardInterrupt, unless someone else has a use for them."""
    raised = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal raised
        if not raised:  # `timeout` sends its signal twice.
            raised = True
            raise KeyboardInterrupt(signal.Signals(number).name)

    with _handling([n for n in _ENDING if signal.getsignal(n) is signal.SIG_DFL], interrupt):
        yield


@contextmanager
def ignored() -> Iterator[None]:
    with _handling([signal.SIGINT, *_ENDING], lambda number, frame: None):
        yield


def drop_outer_frames(
    config: pytest.Config, interrupt: pytest.ExceptionInfo[BaseException]
) -> None:
    """pytest shows one line of an interrupt, but first parses the source of every frame."""
    if not config.getoption("fulltrace", False):
        interrupt.traceback = interrupt.traceback[-1:]


@contextmanager
def _handling(
    numbers: list[signal.Signals], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if signal.getsignal(number) is not None:  # One from C could not be put back.
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
