"""What an experiment has learnt, written down at once so that it survives a crash."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """Private to the experiment, for larger things too."""
        self._path = folder / "journal.jsonl"

    def add(self, topic: str, value: Any) -> None:
        # Ranks share the file, and may be killed halfway: one write, which begins a line.
        with self._path.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps([topic, value])}".encode())

    def all(self, topic: str) -> list[Any]:
        entries = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with contextlib.suppress(json.JSONDecodeError):
                entries.append(json.loads(line))
        return [value for about, value in entries if about == topic]

    def last(self, topic: str, default: Any = None) -> Any:
        return next(reversed(self.all(topic)), default)
