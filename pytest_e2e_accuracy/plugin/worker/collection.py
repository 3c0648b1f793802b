"""Adds the cases to the session, with no test file."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from pytest_e2e_accuracy.case import KNOWN_DTYPES, MODES, Case
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.plugin.worker.item import CaseItem
from pytest_e2e_accuracy.selection.shards import take_shard


class Category(pytest.Collector):
    def __init__(self, *, cases: list[Case], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._cases = cases
        for name in ("e2e", cases[0].dtype, cases[0].mode):
            self.add_marker(name)
        if hasattr(self.config.hook, "pytest_timeout_set_timer"):
            # pytest-timeout would count the wait for memory. A case has --e2e-timeout.
            self.add_marker(pytest.mark.timeout(0))

    def collect(self) -> Iterator[CaseItem]:
        for case in self._cases:
            yield CaseItem.from_parent(self, name=case.model, nodeid=case.id, case=case)


class Collection:
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self.finished: frozenset[str] = frozenset()
        """The cases that a resumed run leaves out."""
        self.all_shards: tuple[str, ...] = ()

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "e2e: a case of --e2e-suite")
        for name in (*KNOWN_DTYPES, *MODES):
            config.addinivalue_line("markers", f"{name}: a case of --e2e-suite in {name}")
        given = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else []
        config.args = [argument for argument in given if argument not in self._spec.id_arguments]
        config.args_source = pytest.Config.ArgsSource.ARGS

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            categories: dict[str, list[Case]] = {}
            for case in self._spec.cases.values():
                categories.setdefault(case.category, []).append(case)
            report.result += [
                Category.from_parent(collector, name=name, nodeid=name, cases=cases)
                for name, cases in categories.items()
            ]
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        # After -k and -m, so that shards balance what runs; before --lf, a runner's own history.
        chosen = {item.nodeid for item in items}
        cases = [case for case in self._spec.cases.values() if case.id in chosen]
        if self._spec.shard:
            self.all_shards = tuple(case.id for case in cases)
            cases = take_shard(cases, self._spec.shard, self._spec.durations)
        unwanted = self._spec.cases.keys() - {c.id for c in cases if c.id not in self.finished}
        if dropped := [item for item in items if item.nodeid in unwanted]:
            items[:] = [item for item in items if item.nodeid not in unwanted]
            config.hook.pytest_deselected(items=dropped)
