import signal

import pytest

# Our `addopts` do not reach the pytest runs that tests start, and those must not be shuffled.
NESTED_OPTIONS = ("PYTEST_ADDOPTS", "-p no:randomly")


@pytest.fixture(scope="session", autouse=True)
def _nested_runs_keep_their_order():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(*NESTED_OPTIONS)
        yield


@pytest.fixture(scope="session", autouse=True)
def _inductor_trusts_the_processors_flags():
    """Or each run with an empty cache first builds a program for each set of instructions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def _nested_runs_hear_ctrl_c():
    """A shell's background job ignores the signal, and so would every process that it starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def pytester(pytester, monkeypatch):
    """pytest's own, which clears that variable."""
    monkeypatch.setenv(*NESTED_OPTIONS)
    return pytester


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough", False):
        left_out = {item for item in items if item.get_closest_marker("thorough")}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked so")
    parser.addoption(
        "--must-run",
        action="append",
        metavar="PATH",
        help="a skip in this test file or folder is a failure: CI has installed what it needs",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _unless_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _unless_skipped((yield), collector.config)


def _unless_skipped(report, config):
    paths = tuple(config.getoption("must_run", None) or ())
    if report.skipped and report.nodeid.startswith(paths):
        report.outcome, report.longrepr = "failed", f"skipped under --must-run: {report.longrepr}"
    return report
