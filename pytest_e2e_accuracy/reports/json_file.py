"""The results file: one JSON object, with a line for each case."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports.environments import machines
from pytest_e2e_accuracy.result import Result, RunResults
from pytest_e2e_accuracy.results_json import FORMAT, MAX_RESULTS_BYTES, parse_results
from pytest_e2e_accuracy.textfile import cannot_write, read_text, replace_file

_CLOSING = "\n]}\n"
_MALFORMED = (
    msgspec.ValidationError,
    KeyError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
)


def write_run(path: Path, run: RunResults) -> None:
    replace_file(path, _chunks(run))


class RunWriter:
    """Keeps a results file readable while its run goes on, at a constant cost for each result."""

    def __init__(self, path: Path, run: RunResults) -> None:
        self._path = path
        self._count = len(run.results)
        write_run(path, run)

    def add(self, result: Result) -> None:
        record = (_record(result, first=not self._count) + _CLOSING).encode()
        try:
            with self._path.open("r+b", buffering=0) as file:
                end = file.seek(0, os.SEEK_END)
                # Blanks claim the space first, so that a full disk leaves the file whole.
                blanks = b" " * (len(record) - len(_CLOSING))
                try:
                    while blanks:
                        blanks = blanks[file.write(blanks) :]
                except OSError:
                    file.truncate(end)
                    raise
                os.pwrite(file.fileno(), record, end - len(_CLOSING))
        except OSError as error:
            raise cannot_write(self._path, error) from error
        self._count += 1


def read_run(path: Path) -> RunResults:
    data = parse_results(read_text(path, MAX_RESULTS_BYTES), path)
    results: dict[str, Result] = {}
    for number, record in enumerate(data["cases"], 1):
        try:
            result = _result(record)
        except _MALFORMED as error:
            raise InputError(f"{path}: case {number}: {_problem(error)}") from error
        if results.setdefault(result.case.id, result) is not result:
            raise InputError(f"{path}: case {number}: {result.case.id} is there twice")
    try:
        return _run(data, tuple(results.values()))
    except _MALFORMED as error:
        raise InputError(f"{path}: {_problem(error)}") from error


def _chunks(run: RunResults) -> Iterator[str]:
    head = {
        "format": FORMAT,
        "started": run.started,
        "environment": run.environment,
        "other_environments": [{"environment": e, "cases": ids} for e, ids in machines(run)[1:]],
        "shard": run.shard,
        "all_shards": run.all_shards,
        "lost_shards": run.lost_shards,
        "selected": run.selected,
    }
    yield "{" + "".join(f'"{name}": {json.dumps(value)},\n' for name, value in head.items())
    yield '"cases": ['
    for index, result in enumerate(run.results):
        yield _record(result, first=not index)
    yield _CLOSING


def _record(result: Result, *, first: bool) -> str:
    return ("\n" if first else ",\n") + json.dumps(result.to_json(), separators=(",", ":"))


def _problem(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f'"{error.args[0]}" is missing'
    return str(error).replace("$.findings", "$.keys").replace("`$.", "`")


def _result(record: Any) -> Result:
    if not isinstance(record, dict):
        raise TypeError("it is not an object")
    for name in ("suite", "model", "dtype", "mode"):
        if name not in record:
            raise KeyError(name)
    result = Result.from_json(record)
    if not result.attempts:
        raise ValueError("it has no attempts")
    if record.get("status", result.status) != result.status:
        raise ValueError(f"its status is {record['status']}, but its attempts say {result.status}")
    return result


def _run(data: dict[str, Any], results: tuple[Result, ...]) -> RunResults:
    others = data.get("other_environments", ())
    elsewhere = {id_: other["environment"] for other in others for id_ in other["cases"]}
    head = {name: value for name, value in data.items() if value is not None}
    run = RunResults.from_json({**head, "results": (), "case_environments": elsewhere})
    if run.shard and not 1 <= run.shard[0] <= run.shard[1]:
        raise ValueError(f'"shard" should be like [2, 4], not {list(run.shard)}')
    return replace(run, results=results)
