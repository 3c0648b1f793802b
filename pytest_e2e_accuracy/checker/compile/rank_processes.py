"""Runs one function in a process for each rank, and ends them all if one fails."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
import torch

from pytest_e2e_accuracy.checker.failures import FailedElsewhereError
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Attempt, Status

_POLL_SECONDS = 0.1
"""A rank's own children can hold open the pipe that would tell of its end."""


@dataclass
class Rank:
    number: int
    folder: Path
    """Shared by all ranks."""

    @property
    def phase(self) -> str:
        """Kept in a file, which outlives a crash."""
        path = self.folder / f"phase-{self.number}"
        return (path.read_text() if path.exists() else "") or "build"

    @phase.setter
    def phase(self, name: str) -> None:
        (self.folder / f"phase-{self.number}").write_text(name)

    @property
    def answer_path(self) -> Path:
        return self.folder / f"answer-{self.number}.pt"


Work = Callable[[Rank, Any], Any]
"""Takes the order, and returns an answer. An `Attempt` stands for a failure."""


@dataclass
class Ranks:
    folder: Path
    processes: list[BaseProcess]
    starters: list[Connection]

    def run(self, order: object) -> list[Any]:
        with _must_pickle():
            torch.save(order, self.folder / "order.pt")
        for starter in self.starters:
            with suppress(BrokenPipeError):
                starter.send(None)
        answers: dict[int, Any] = {}
        while waiting := {r: p for r, p in enumerate(self.processes) if r not in answers}:
            multiprocessing.connection.wait([p.sentinel for p in waiting.values()], _POLL_SECONDS)
            ended = [rank for rank, process in waiting.items() if not process.is_alive()]
            # The first to fail is the cause: the others fail because it has gone.
            for rank in sorted(ended, key=self._answered_at):
                answers[rank] = self._answer(rank)
        return [answers[rank] for rank in sorted(answers)]

    def _answered_at(self, rank: int) -> int:
        path = Rank(rank, self.folder).answer_path
        return path.stat().st_mtime_ns if path.exists() else 0

    def _answer(self, rank: int) -> Any:
        if not self._answered_at(rank):
            cause = _cause(self.processes[rank].exitcode or 0)
            raise FailedElsewhereError(
                Attempt(Status.CRASH, f"rank {rank} {cause}", phase=Rank(rank, self.folder).phase)
            )
        answer = torch.load(Rank(rank, self.folder).answer_path, weights_only=False)
        if isinstance(answer, Attempt):
            raise FailedElsewhereError(replace(answer, message=f"{answer.message} (rank {rank})"))
        return answer


@contextmanager
def waiting_ranks(count: int, work: Work, may_fork: bool) -> Iterator[Ranks]:
    """They start now, while this process can still fork, and work once they get their order."""
    context: Any = multiprocessing.get_context("fork" if may_fork else "spawn")
    if not may_fork:
        with _must_pickle():  # multiprocessing would move the user's tensors to shared memory.
            work = partial(_unpickled, pickle.dumps(work))
    with tempfile.TemporaryDirectory(prefix="ranks-") as folder:
        ranks = Ranks(Path(folder), [], [])
        try:
            for rank in range(count):
                start, starter = context.Pipe(duplex=False)
                process = context.Process(
                    target=_live, args=(work, Rank(rank, ranks.folder), start)
                )
                _start(process)
                start.close()
                ranks.processes.append(process)
                ranks.starters.append(starter)
            yield ranks
        finally:
            for process in ranks.processes:
                _kill_with_children(process)


def _start(process: BaseProcess) -> None:
    try:
        process.start()
    except RuntimeError as error:
        if "bootstrapping phase" not in str(error):
            raise
        guard = 'if __name__ == "__main__":'
        raise InputError(f"each rank imports your script: put the check under {guard}") from error


def _unpickled(work: bytes, rank: Rank, order: object) -> Any:
    return pickle.loads(work)(rank, order)


def _live(work: Work, rank: Rank, start: Connection) -> None:
    start.recv()
    answer = work(rank, torch.load(rank.folder / "order.pt", weights_only=False, mmap=True))
    path = rank.answer_path
    torch.save(answer, path.with_suffix(".part"))
    path.with_suffix(".part").rename(path)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    _kill_children(os.getpid())
    os._exit(0)  # An orderly exit would wait for the other ranks.


@contextmanager
def _must_pickle() -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        what = "the model and the backend"
        raise InputError(f"{what} must be picklable to reach other ranks: {error}") from error


def _kill_with_children(process: BaseProcess) -> None:
    if process.is_alive() and process.pid is not None:
        _kill_children(process.pid)
        process.kill()
    process.join()


def _kill_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


def _cause(exit_code: int) -> str:
    if exit_code < 0:
        return f"died of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code} and no result"
