"""How results and evidence ride in pytest's reports, so that workers need no shared files."""

from __future__ import annotations

import base64
import io
import json
import zipfile
from pathlib import Path

import pytest

from pytest_e2e_accuracy.result import Result

_RESULT = "e2e_result"
_EVIDENCE = "e2e_evidence"


def attach_result(report: pytest.TestReport, result: Result) -> None:
    setattr(report, _RESULT, json.dumps(result.to_json()))


def take_result(report: pytest.TestReport) -> Result | None:
    """Removes it too, because pytest keeps every report to the end."""
    text = vars(report).pop(_RESULT, None)
    return Result.from_json(json.loads(text)) if text else None


def attach_evidence(report: pytest.TestReport, folder: Path) -> None:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    if not files:
        return
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in files:
            archive.write(path, path.relative_to(folder))
    setattr(report, _EVIDENCE, base64.b64encode(buffer.getvalue()).decode())


def take_evidence(report: pytest.TestReport, folder: Path) -> None:
    if text := vars(report).pop(_EVIDENCE, None):
        with zipfile.ZipFile(io.BytesIO(base64.b64decode(text))) as archive:
            archive.extractall(folder)


def relocate(result: Result, moves: dict[str, str]) -> Result:
    """The result with each of a remote worker's folders replaced by the controller's."""
    text = json.dumps(result.to_json())
    for old, new in moves.items():
        if old:
            text = text.replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])
    return Result.from_json(json.loads(text))


def encodable(text: str) -> str:
    """xdist cannot send a lone surrogate, and would drop the whole report."""
    return text.encode(errors="backslashreplace").decode()
