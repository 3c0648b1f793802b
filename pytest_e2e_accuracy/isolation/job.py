"""What a child process is asked to do, and how it ended. Both cross processes as JSON."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Job:
    call: str
    """`module:function`, called as `function(host, **arguments)`. It returns JSON data."""
    arguments: dict[str, Any]
    timeout: float
    """In seconds, not counting waits for memory."""
    log: str | None = None
    """The file for everything that the child prints."""
    preload: list[tuple[str, list[Any]]] = field(default_factory=list)
    """Functions, with their arguments, that a fork server calls once before it forks."""
    supervision: dict[str, Any] = field(default_factory=dict)
    """The fields of the child's `Supervision`."""
    cwd: str | None = None
    path: list[str] | None = None
    environ: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    returned: bool = False
    value: Any = None
    error: str = ""
    """What the function raised, or why no process could be started."""
    signal: int | None = None
    exit_code: int | None = None
    timed_out: bool = False
    phase: str = ""
    size: str = ""
    """This and `phase` are the last that the child gave to `Supervision.enter_phase`."""
    output_tail: str = ""
    seconds: float = 0.0
    waiting: float = 0.0
    peak_memory: int = 0
    """Resident bytes."""
    cpu_seconds: float = 0.0
    remedies: list[str] = field(default_factory=list)
    """What the child gave to `Supervision.offer`."""
    left_processes: bool = False
    """Processes that it had started were still running, and were killed."""

    @property
    def cause(self) -> str:
        """Why there is no value, in a few words."""
        if self.timed_out:
            return f"no result after {self.seconds:.0f} s"
        if self.error:
            return self.error
        if self.signal is not None:
            names = {member.value: member.name for member in signal.Signals}
            return f"killed by {names.get(self.signal, f'signal {self.signal}')}"
        return f"exited with code {self.exit_code} and no result"


@dataclass(frozen=True)
class Circumstances:
    """What went on around a supervised job, which may excuse its failure."""

    card: int | None = None
    shared_card: bool = False
    shared_machine: bool = False
    neighbour_hung: bool = False
    supervisor_lost: bool = False
    kernel_killed_for_memory: bool = False
    """The kernel's out-of-memory killer struck while the job ran."""
    cache_suspect: bool = False
    """The kernel cache is from an earlier run, or a kill or a full disk may have cut a file."""
