"""What the run's results add to pytest's own exit code."""

from __future__ import annotations

import pytest

from pytest_e2e_accuracy.plugin.options.arguments import UNJUDGED
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.reports.coverage import compared_any
from pytest_e2e_accuracy.reports.phrases import count, some
from pytest_e2e_accuracy.result import Outcome, RunResults, Status

FLAKY = 7
"""What pytest-rerunfailures gives under `--fail-on-flaky`, though only without workers."""
ABORT_BISECT = 130


def decide(status: int, run: RunResults, spec: RunSpec, fail_on_flaky: bool) -> tuple[int, str]:
    """The exit code, and a sentence on why where pytest's own summary does not show it."""
    if spec.settings.bisect:
        return _for_bisect(status, run, spec.settings.bisect)
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        return status, ""
    if not run.selected:
        # Also where the user's own tests passed: the suite was asked for.
        return pytest.ExitCode.NO_TESTS_COLLECTED, _why_empty(run, spec)
    failed = pytest.ExitCode.TESTS_FAILED
    if run.lost:
        return failed, f"The run is red: {len(run.lost)} of the selected cases never finished."
    if red := [result.case.id for result in run.results if spec.is_red(result)]:
        return failed, f"The run is red: {some(red, 1)} failed."
    if not compared_any(run):
        return failed, "The run is red: no case got as far as a comparison, so nothing was checked."
    flaky = [result.case.id for result in run.results if result.outcome is Outcome.FLAKY]
    if flaky and fail_on_flaky:
        return FLAKY, f"The run is red under --fail-on-flaky: {some(flaky, 1)} needed a rerun."
    return pytest.ExitCode.OK, ""


def safe_for_git(code: int) -> int:
    """For a session that ended before `decide`: git takes pytest's own codes for a bad commit."""
    if code == pytest.ExitCode.INTERRUPTED:
        return ABORT_BISECT
    return code if code in (0, 1, ABORT_BISECT) else UNJUDGED


def _for_bisect(status: int, run: RunResults, hunted: str) -> tuple[int, str]:
    if status == pytest.ExitCode.INTERRUPTED:
        return ABORT_BISECT, "Interrupted: git bisect stops here."
    seen = {attempt.status.value for result in run.results for attempt in result.attempts}
    if hunted in seen:
        return 1, f"This commit is bad: {hunted}."
    if seen == {Status.PASS} and not run.lost:
        return 0, "This commit is good."
    others = ", ".join(sorted(seen - {Status.PASS})) or "no result"
    return UNJUDGED, f"This commit cannot be judged: {others}."


def _why_empty(run: RunResults, spec: RunSpec) -> str:
    if run.shard and 0 < len(run.all_shards) < run.shard[0]:
        cases = count(len(run.all_shards), "case")
        return f"Shard {run.shard[0]}/{run.shard[1]} is empty: the whole selection has {cases}."
    hint = " An empty --e2e-suite= runs only your own tests." if spec.has_own_tests else ""
    return f"No case of the suite was selected.{hint}"
