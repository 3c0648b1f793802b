"""Plain data that crosses between processes, and into files, as JSON."""

from collections.abc import Mapping
from typing import Any

from pytest_e2e_accuracy.backports import Self


class Record:
    """For dataclasses. Reading checks every type, and ignores the fields of later versions."""

    def to_json(self) -> dict[str, Any]:
        import msgspec  # Not above: the workflow plans its jobs with nothing installed.

        return dict(msgspec.to_builtins(self))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        import msgspec

        # Not strict: JSON has no infinity but as text, and other tools write 1 as 1.0.
        return msgspec.convert(data, cls, strict=False)
