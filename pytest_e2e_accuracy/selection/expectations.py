"""What is expected of each case, by the user's rules, then a baseline, then the suite's rules."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.result import Attempt, Outcome, Result, Status
from pytest_e2e_accuracy.selection.baselines.lookup import Baseline
from pytest_e2e_accuracy.selection.rules import doubts
from pytest_e2e_accuracy.selection.rules.from_toml import read_toml_rules
from pytest_e2e_accuracy.selection.rules.from_yaml import read_yaml_rules
from pytest_e2e_accuracy.selection.rules.rule import Expect, Rule
from pytest_e2e_accuracy.selection.suites import Suite
from pytest_e2e_accuracy.selection.tables.table import Notify


@dataclass(frozen=True)
class Expectation:
    rule: Rule = field(default_factory=Rule)
    """The rule for the size that the case is planned at."""
    rules_if_smaller: Mapping[str, Rule] = field(default_factory=dict)
    """Under size `auto`, by size, the rules for a model that turns out not to fit."""
    graph_breaks: int | None = None

    @property
    def skip(self) -> bool:
        return self.rule.expect is Expect.SKIP

    @property
    def flaky(self) -> bool:
        return self.rule.expect is Expect.FLAKY

    @property
    def reruns(self) -> int:
        """The most reruns that an accuracy failure can get, before the size that runs is known."""
        rules = (self.rule, *self.rules_if_smaller.values())
        return max(rule.reruns if rule.expect is Expect.FLAKY else 0 for rule in rules)

    @property
    def reason(self) -> str:
        return "" if self.rule.expect is Expect.PASS else self.rule.reason

    def after(self, attempt: Attempt) -> Expectation:
        """The expectation for the size that really ran."""
        rule = self.rules_if_smaller.get(attempt.size, self.rule)
        return replace(self, rule=rule, rules_if_smaller={})

    def expects(self, attempt: Attempt) -> bool:
        """Whether the attempt is the failure that was expected."""
        return self.after(attempt).rule.covers(attempt)

    def settle(self, case: Case, attempts: Sequence[Attempt], *, repeated: bool = False) -> Result:
        """The result of a first attempt with its reruns, or of independent repeats."""
        last = attempts[-1]
        final = self.after(last)
        outcome = final._outcome(attempts, repeated)
        reason = final.reason
        if outcome is Outcome.SKIPPED and not self.skip:
            reason = last.message
        elif outcome is Outcome.FAILED and final.rule.expect is Expect.FAILURE:
            reason = f"expected {final.rule.describe_failure()} instead: {reason}"
        return Result(
            replace(case, size=last.size or case.size),
            tuple(attempts),
            outcome,
            reason=reason,
            marked_flaky=final.flaky,
            repeated=repeated,
            expected_graph_breaks=self.graph_breaks,
        )

    def _outcome(self, attempts: Sequence[Attempt], repeated: bool) -> Outcome:
        if all(attempt.status is Status.SKIPPED for attempt in attempts):
            return Outcome.SKIPPED
        deciding = attempts if repeated else attempts[-1:]
        if failures := [attempt for attempt in deciding if attempt.status is not Status.PASS]:
            return Outcome.EXPECTED_FAILURE if all(map(self.expects, failures)) else Outcome.FAILED
        if any(attempt.status is not Status.PASS for attempt in attempts):
            return Outcome.FLAKY
        return Outcome.NEWLY_PASSING if self.rule.expect is Expect.FAILURE else Outcome.PASSED


@dataclass(frozen=True)
class Expectations:
    user_rules: Sequence[Rule] = ()
    baseline: Baseline | None = None
    suite_rules: Sequence[Rule] = ()
    notices: list[str] = field(default_factory=list)
    """What the user should hear, once, of how the files were read."""

    @classmethod
    def load(
        cls,
        suite: Suite,
        *,
        rules: Sequence[Path] = (),
        baseline: Path | None = None,
        default_rules: bool = True,
        backend: str = "",
    ) -> Expectations:
        notices: list[str] = []
        user_rules = [rule for path in rules for rule in _read(Path(path), suite, notices.append)]
        recorded = (
            Baseline(Path(baseline), suite.name, notices.append, backend) if baseline else None
        )
        own = Path(suite.rules) if default_rules and suite.rules else None
        suite_rules = _read(own, suite, notices.append) if own else []
        return cls(user_rules, recorded, suite_rules, list(dict.fromkeys(notices)))

    def notices_for(
        self, cases: Collection[Case], device: str, versions: Mapping[str, str]
    ) -> list[str]:
        """`notices`, and what can be said only once the device and its libraries are known."""
        notices = list(self.notices)
        rules = [*self.user_rules, *self.suite_rules]
        for backend in {case.backend for case in cases}:
            notices += doubts.about_machine(rules, device, backend, _canonical(versions))
        if self.baseline:
            kinds = {case.category: replace(case, device=device) for case in cases}
            notices += self.baseline.gaps(kinds.values())
        return list(dict.fromkeys(notices))

    def for_case(self, case: Case, versions: Mapping[str, str]) -> Expectation:
        """`case` has its real device. `versions` gives each installed library's."""
        installed = _canonical(versions)
        recorded, graph_breaks = self._recorded(case)

        def rule_at(size: str, *, can_skip: bool) -> Rule:
            sized = replace(case, size=size)
            user_rule, suite_rule = (
                _last_match(rules, sized, installed, can_skip)
                for rules in (self.user_rules, self.suite_rules)
            )
            # A baseline has no word for flaky, so its "pass" does not contradict that mark.
            should_pass = recorded is not None and recorded.expect is Expect.PASS
            if should_pass and suite_rule and suite_rule.expect is Expect.FLAKY:
                return user_rule or suite_rule
            return user_rule or recorded or suite_rule or Rule()

        if case.size != "auto":
            return Expectation(rule_at(case.size, can_skip=True), {}, graph_breaks)
        if case.source:  # A user's file has one size.
            return Expectation(rule_at("full", can_skip=True), {}, graph_breaks)
        if case.device.partition(":")[0] == "cpu":
            return Expectation(rule_at("tiny", can_skip=True), {}, graph_breaks)
        # Only the child learns that a model does not fit, and by then it is too late to skip.
        planned = rule_at("full", can_skip=True)
        smaller = {size: rule_at(size, can_skip=False) for size in ("shallow", "tiny")}
        return Expectation(planned, smaller, graph_breaks)

    def _recorded(self, case: Case) -> tuple[Rule | None, int | None]:
        """The baseline's word on the case, as a rule, and the graph breaks that it records."""
        file = self.baseline.file_for(case) if self.baseline else None
        column = file.status_column(case) if file else None
        if not file or not column:
            return None, None
        entry = next(iter(file.entries_of(case)), None)
        if not entry:
            return Rule(), None
        status = entry.statuses[column]
        if status is Status.PASS:
            return Rule(), entry.graph_breaks
        reason = f"recorded as {status} in {file.path.name}:{entry.row.line}"
        return Rule(Expect.FAILURE, reason, statuses=(status,)), entry.graph_breaks


def _canonical(versions: Mapping[str, str]) -> dict[str, str]:
    return {canonicalize_name(name): version for name, version in versions.items()}


def _last_match(
    rules: Sequence[Rule], case: Case, versions: Mapping[str, str], can_skip: bool
) -> Rule | None:
    usable = (rule for rule in reversed(rules) if can_skip or rule.expect is not Expect.SKIP)
    return next((rule for rule in usable if rule.applies_to(case, versions)), None)


def _read(path: Path, suite: Suite, notify: Notify) -> list[Rule]:
    if path.suffix.casefold() in (".yaml", ".yml"):
        return read_yaml_rules(path, notify)
    rules = read_toml_rules(path)
    if not rules:
        notify(f"{path}: no rules in the file")
    for rule in (rule for rule in rules if "\ufffd" in rule.reason):
        notify(f"{rule.place}: a letter of the reason cannot be shown: save the file as UTF-8")
    for doubt in doubts.about_names(rules, suite):
        notify(doubt)
    return rules
