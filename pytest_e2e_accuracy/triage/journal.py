"""What a probe has learnt, written down at once so that it survives the probe's crash."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """Private to the probe, for larger things too."""
        self._path = folder / "journal.jsonl"

    def add(self, topic: str, value: Any) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps([topic, value]) + "\n")

    def all(self, topic: str) -> list[Any]:
        entries = []
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            for line in self._path.read_text(encoding="utf-8").splitlines():
                entries.append(json.loads(line))
        return [value for about, value in entries if about == topic]

    def last(self, topic: str, default: Any = None) -> Any:
        return next(reversed(self.all(topic)), default)
