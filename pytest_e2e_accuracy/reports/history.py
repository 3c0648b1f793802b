"""Past runs: how often each case fails, since when, and which flaky marks are out of date."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports import environments, phrases
from pytest_e2e_accuracy.reports.document import Section, grouped, table
from pytest_e2e_accuracy.reports.json_file import read_run
from pytest_e2e_accuracy.reports.rates import rate
from pytest_e2e_accuracy.result import Result, Status

# So many passes in a row put the rate of failure under about one in six.
CLEAN_ATTEMPTS_TO_DROP_A_MARK = 20


class _Series(NamedTuple):
    """Results are each other's history only where these agree."""

    case_id: str
    device: str
    size: str
    backend: str
    tolerance: str
    checks: str


@dataclass(frozen=True)
class _Record:
    """A result without its keys, of which a year of runs has too many to keep."""

    run: str
    started: datetime
    environment: dict[str, Any]
    status: Status
    attempts: tuple[tuple[int, Status], ...]
    """Each one's seed and status."""
    marked_flaky: bool

    @property
    def good(self) -> bool:
        return self.status is Status.PASS


def history(folder: Path) -> list[Section]:
    series, remarks = _read(folder)
    varying = [name for name in _Series._fields[1:] if len({getattr(s, name) for s in series}) > 1]
    settings = next(iter(series))._asdict().items() if series else ()
    usual = ("checks", phrases.ALL_CHECKS)
    if shared := [
        pair for pair in settings if pair[0] not in ("case_id", *varying) and pair != usual
    ]:
        remarks.append(", ".join(map(" ".join, shared)))
    named = {
        ", ".join([key.case_id, *(f"{name} {getattr(key, name)}" for name in varying)]): records
        for key, records in sorted(series.items())
    }
    add = [(name, why) for name, records in named.items() if (why := _reason_to_mark(records))]
    drop = [(name, why) for name, records in named.items() if (why := _reason_to_unmark(records))]
    rates = [
        (name, rate(*_failures(records)), str(len(records)), records[-1].status)
        for name, records in sorted(named.items(), key=lambda item: -_share_failed(item[1]))
    ]
    return [
        Section(f"History of {phrases.count(len(named), 'case')}", remarks),
        *_breaks(named),
        *table("Flaky marks to add", ("case", "why"), add),
        *table("Flaky marks to drop", ("case", "why"), drop),
        *table("Rates", ("case", "failed attempts", "runs", "latest"), rates),
    ]


def _read(folder: Path) -> tuple[dict[_Series, list[_Record]], list[str]]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    paths = sorted(folder.rglob("*.[jJ][sS][oO][nN]"))
    if not paths:
        raise InputError(f"{folder} holds no .json results files")
    series: dict[_Series, list[_Record]] = defaultdict(list)
    seen, copies, lost, times = set(), 0, 0, []
    for path in paths:
        run = read_run(path)
        times.append(started := _time(run.started, path))
        lost += len(run.lost)
        label = f"{path.relative_to(folder)} ({started:%Y-%m-%d %H:%M})"
        for result in run.results:
            if (fingerprint := _fingerprint(result, started)) in seen:
                copies += 1
            elif result.status is not Status.SKIPPED:
                seen.add(fingerprint)
                settings = phrases.settings_of(result) | {"checks": phrases.checks(result.case)}
                key = _Series(result.case.id, *(settings[name] for name in _Series._fields[1:]))
                attempts = tuple((attempt.seed, attempt.status) for attempt in result.attempts)
                environment = run.environment_of(result.case.id)
                series[key].append(
                    _Record(
                        label, started, environment, result.status, attempts, result.marked_flaky
                    )
                )
    for records in series.values():
        records.sort(key=lambda record: record.started)
    remarks = [
        f"{phrases.count(len(paths), 'file')}, {min(times):%Y-%m-%d} to {max(times):%Y-%m-%d}"
    ]
    if copies:
        remarks.append(f"Counted once: {phrases.count(copies, 'result')} found in a second file.")
    if lost:
        remarks.append(f"Not counted: {phrases.count(lost, 'lost case')}.")
    return series, remarks


def _time(started: str, path: Path) -> datetime:
    try:
        time = datetime.fromisoformat(started.replace("Z", "+00:00"))  # For Python 3.10.
    except ValueError:
        raise InputError(f'{path}: "started" must be an ISO 8601 time, not {started!r}') from None
    return time.astimezone(timezone.utc) if time.tzinfo else time.replace(tzinfo=timezone.utc)


def _fingerprint(result: Result, started: datetime) -> int:
    """The same for a result in a shard and in its merged file, which started at another time."""
    measured = [(a.status, a.seconds, a.timings, a.peak_memory) for a in result.attempts]
    was_timed = any(attempt.timings for attempt in result.attempts)
    return hash(repr((result.case, measured, None if was_timed else started)))


def _statuses(records: Sequence[_Record]) -> list[Status]:
    return [status for record in records for _, status in record.attempts]


def _failures(records: Sequence[_Record]) -> tuple[int, int]:
    statuses = _statuses(records)
    return len(statuses) - statuses.count(Status.PASS), len(statuses)


def _share_failed(records: Sequence[_Record]) -> float:
    failures, attempts = _failures(records)
    return failures / attempts


def _breaks(named: dict[str, list[_Record]]) -> list[Section]:
    """Each case's latest step from good to bad. Cases that took it together share a section."""
    steps = []
    for name, records in named.items():
        if falls := [(a, b) for a, b in pairwise(records) if a.good and not b.good]:
            steps.append((name, *falls[-1], records[-1]))
    steps.sort(key=lambda step: step[2].started, reverse=True)
    sections = []
    together = grouped(
        steps, lambda s: (s[1].run, s[2].run, id(s[1].environment), id(s[2].environment))
    )
    for group in together.values():
        _, good, bad, _ = group[0]
        rows = environments.differences([good.environment, bad.environment])
        lines = [
            f"{name}: {first_bad.status}, {'passing again' if last.good else 'still failing'}"
            for name, _, first_bad, last in group
        ]
        lines += [] if rows else ["The environments do not differ."]
        title = f"Last good {good.run}, first bad {bad.run}"
        sections.append(Section(title, lines, ("name", "last good", "first bad"), rows))
    return sections


def _reason_to_mark(records: Sequence[_Record]) -> str:
    """A flaky mark reruns accuracy failures only, so no other failure counts."""
    if records[-1].marked_flaky or _clean_streak(records) >= CLEAN_ATTEMPTS_TO_DROP_A_MARK:
        return ""
    for record in reversed(records):
        failed = {seed for seed, status in record.attempts if status is Status.FAIL_ACCURACY}
        if any((seed, Status.PASS) in record.attempts for seed in failed):
            return f"failed and passed on one seed in {record.run}"
    judged = [r for r in records if r.status in (Status.PASS, Status.FAIL_ACCURACY)]
    flips = [
        (a, b)
        for a, b in pairwise(judged)
        if a.good != b.good and a.attempts[0][0] == b.attempts[0][0]
    ]
    # Two flips across changing environments are a regression and its fix.
    unexplained = sum(a.environment == b.environment for a, b in flips)
    if unexplained >= 2:
        return f"changed between pass and fail {unexplained} times with no change of environment"
    return f"changed between pass and fail {len(flips)} times" if len(flips) >= 4 else ""


def _reason_to_unmark(records: Sequence[_Record]) -> str:
    if not records[-1].marked_flaky:
        return ""
    if (streak := _clean_streak(records)) >= CLEAN_ATTEMPTS_TO_DROP_A_MARK:
        return f"its last {streak} attempts passed"
    recent = _statuses(records)[-CLEAN_ATTEMPTS_TO_DROP_A_MARK:]
    if len(recent) == CLEAN_ATTEMPTS_TO_DROP_A_MARK and Status.PASS not in recent:
        return f"its last {len(recent)} attempts all failed: it is broken, not flaky"
    return ""


def _clean_streak(records: Sequence[_Record]) -> int:
    newest_first = _statuses(records)[::-1]
    failures = (index for index, status in enumerate(newest_first) if status is not Status.PASS)
    return next(failures, len(newest_first))
