"""`--lf` and `--ff` on a remote worker, where pytest would read that machine's own cache."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class LastFailed:
    """Made on the controller, and registered on the worker. It selects just as pytest does."""

    node_ids: frozenset[str]
    only: bool
    """`--lf`, as opposed to `--ff`."""
    none_without_failures: bool

    @classmethod
    def of(cls, config: pytest.Config) -> LastFailed | None:
        only = config.getoption("lf", False)
        if not (only or config.getoption("failedfirst", False)):
            return None
        node_ids = frozenset(config.cache.get("cache/lastfailed", {}))
        return cls(node_ids, only, config.getoption("last_failed_no_failures") == "none")

    def take_over(self, config: pytest.Config) -> None:
        config.option.lf = config.option.failedfirst = False
        config.pluginmanager.register(self)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        failed = [item for item in items if item.nodeid in self.node_ids]
        if (failed and self.only) or (self.none_without_failures and not self.node_ids):
            items[:] = failed
        else:
            items.sort(key=lambda item: item.nodeid not in self.node_ids)
