"""Turns xdist's workers on for a run of cases, without the user's asking."""

from __future__ import annotations

import importlib
import os

import pytest

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.system.limits import worker_count
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec

# Stepwise skips all that is collected before the last failure, so it needs them run in that order.
_NEED_ONE_PROCESS = ("usepdb", "stepwise", "stepwise_skip", "stepwise_reset")


def choose_workers(config: pytest.Config, spec: RunSpec) -> bool:
    """Fill in xdist's options where the user has not. Returns whether there will be workers."""
    option = config.option
    if not hasattr(option, "numprocesses"):
        return False
    if option.dist == "each":
        raise InputError("--dist=each would give a case several results: run once for each machine")
    if option.numprocesses is None and not option.tx:
        watching = config.getoption("capture", "no") == "no"
        serial = watching or any(config.getoption(name, False) for name in _NEED_ONE_PROCESS)
        option.numprocesses = 0 if serial else "auto"
    if option.numprocesses in ("auto", "logical"):
        from_environment = os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS", "")
        usual = worker_count(may_wait=spec.template.device != "cpu")
        count = int(from_environment) if from_environment.isdecimal() else usual
        useful = count if spec.has_own_tests else min(count, len(spec.cases))
        option.numprocesses = 0 if config.getoption("usepdb", False) else useful
    if option.numprocesses == 0:
        return False
    if option.dist == "no":
        option.dist = "load"
    if option.maxschedchunk is None:
        option.maxschedchunk = 1
    if option.maxworkerrestart is None:
        # With xdist's own budget, a few killed workers would end a long run.
        option.maxworkerrestart = str(len(spec.cases) + 4 * (option.numprocesses or 1))
    _tell_pytest_cov(config)
    return True


def _tell_pytest_cov(config: pytest.Config) -> None:
    """It reads `-n` before any conftest is loaded, and fails on workers that it did not expect."""
    plugin = config.pluginmanager.get_plugin("_cov")
    if plugin and plugin.cov_controller and not hasattr(plugin.cov_controller, "configure_node"):
        plugin.cov_controller.pause()
        plugin.start(importlib.import_module("pytest_cov.engine").DistMaster)
