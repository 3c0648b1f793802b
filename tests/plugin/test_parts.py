"""The parts with logic of their own, against plain data."""

from types import SimpleNamespace

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.scheduling.idle import Load
from pytest_e2e_accuracy.isolation.scheduling.order import Demand, Order
from pytest_e2e_accuracy.plugin.controller import exit_code
from pytest_e2e_accuracy.plugin.controller.forecast import Forecast
from pytest_e2e_accuracy.plugin.controller.held_back import HeldBack
from pytest_e2e_accuracy.plugin.options import values
from pytest_e2e_accuracy.plugin.options.table import Settings
from pytest_e2e_accuracy.plugin.worker import artifacts
from pytest_e2e_accuracy.plugin.worker.reruns import Reruns
from pytest_e2e_accuracy.plugin.xdist.briefing import place_suite, suite_files
from pytest_e2e_accuracy.plugin.xdist.scheduler import OneAtATime
from pytest_e2e_accuracy.result import Attempt, Outcome, Result, RunResults, Status
from pytest_e2e_accuracy.selection.expectations import Expectation
from pytest_e2e_accuracy.selection.rules.rule import Expect, Rule

SECONDS = {"short": 1, "long": 9, "longest": 20, "middle": 5}


class Node:
    shutting_down = False

    def __init__(self, ids):
        self.ids, self.got = ids, []

    def send_runtest_some(self, indices):
        first, second = indices
        assert first == second
        self.got.append(self.ids[first])


def schedule(finished=(), host_memory=100, held_back=None):
    scheduler = OneAtATime(
        None, 2, Order(2, host_memory), lambda id_: Demand(SECONDS[id_], 10), finished.__contains__
    )
    scheduler.on_held_back = (held_back or HeldBack()).note
    nodes = Node(list(SECONDS)), Node(list(reversed(SECONDS)))
    for node in nodes:
        assert not scheduler.collection_is_completed
        assert not scheduler.tests_finished
        scheduler.add_node(node)
        scheduler.add_node_collection(node, node.ids)
    scheduler.schedule()
    return scheduler, *nodes


def complete(scheduler, node):
    index = node.ids.index(node.got[-1])
    for _copy in range(2):
        scheduler.mark_test_complete(node, index)


def test_no_case_waits_behind_a_busy_worker():
    scheduler, busy, free = schedule()
    for _ in range(3):
        complete(scheduler, free)
    assert (busy.got, free.got) == (["longest"], ["long", "middle", "short"])
    assert not scheduler.tests_finished
    complete(scheduler, busy)
    assert scheduler.tests_finished


def test_at_the_start_no_case_too_many_races_the_longest_for_the_hosts_memory():
    scheduler, first, second = schedule(host_memory=15)
    assert (first.got, second.got) == (["longest"], [])
    complete(scheduler, first)
    assert (first.got, second.got) == (["longest", "long"], ["middle"])


@pytest.mark.parametrize(
    ("host_memory", "cores", "count", "lost"), [(15, 2, 1, 30), (15, 1, 1, 0), (100, 4, 0, 0)]
)
def test_a_case_that_is_held_back_counts_as_waiting_for_the_host(host_memory, cores, count, lost):
    now, load = 5, Load(cores, idle={"host memory": 2}, unasked=50, waiting={"host memory": 1})
    held_back = HeldBack(lambda: now)
    scheduler, first, _ = schedule(host_memory=host_memory, held_back=held_back)
    assert held_back.added_to(load).waiting == {"host memory": 1 + count}
    for _ in range(2):
        now += 30
        complete(scheduler, first)
    after = held_back.added_to(load)
    assert (after.idle, after.unasked) == ({"host memory": 2 + lost}, 50 - lost)
    assert after.waiting == load.waiting


def test_a_case_larger_than_the_host_still_starts():
    _, first, second = schedule(host_memory=5)
    assert (first.got, second.got) == (["longest"], [])


def test_a_dead_worker_takes_only_an_unfinished_case_with_it():
    scheduler, first, second = schedule(finished={"long"})
    assert [scheduler.remove_node(node) for node in (first, second)] == ["longest", None]
    replacement = Node(list(SECONDS))
    scheduler.add_node(replacement)
    scheduler.add_node_collection(replacement, replacement.ids)
    scheduler.schedule()
    assert replacement.got == ["middle"]


@pytest.mark.parametrize(("workers", "left"), [(1, 35), (4, 20)])
def test_the_time_left_is_shared_by_the_workers_but_no_case_is(workers, left):
    assert Forecast(SECONDS.get).seconds_left(0, list(SECONDS), workers) == left


@pytest.mark.parametrize(("worked", "left"), [(10, 40), (5, 20), (None, 20)])
def test_a_slow_machine_makes_the_last_case_longer_and_others_waits_do_not(worked, left):
    forecast = Forecast(SECONDS.get)
    forecast.started["middle"] = 0
    forecast.finish("middle", 10, worked)
    assert forecast.seconds_left(10, ["longest"], workers=4) == left


def test_spare_workers_do_not_shorten_the_time_left():
    forecast = Forecast(lambda id_: 10)
    forecast.cores = 4
    assert forecast.seconds_left(0, list("abcdefghij"), workers=5) == 25


def test_a_case_that_is_kept_for_the_end_adds_its_time_until_all_have_begun():
    forecast = Forecast(SECONDS.get)
    forecast.kept_for_the_end = ["middle"]
    assert forecast.seconds_left(0, list(SECONDS), workers=1) == 35 + SECONDS["middle"]
    forecast.started = dict.fromkeys(SECONDS, 0)
    assert forecast.seconds_left(0, list(SECONDS), workers=1) == 35


def test_an_overdue_case_is_not_said_to_be_about_to_end():
    forecast = Forecast({"hangs": 10, "done": 1000}.get)
    forecast.started |= {"hangs": 800, "done": 0}
    forecast.finish("done", 1000, worked=1000)
    assert forecast.seconds_left(1000, ["hangs"], workers=2) == 40


@pytest.mark.parametrize(
    ("bisect", "status", "statuses", "code"),
    [
        ("", 0, ["pass", "skipped"], 0),
        ("", 5, ["pass", "pass"], 0),  # Resumed, with nothing left to run.
        ("", 0, ["pass"], 1),
        ("", 0, ["skipped", "skipped"], 1),
        ("", 2, ["pass"], 2),
        ("fail_accuracy", 0, ["pass", "pass"], 0),
        ("fail_accuracy", 1, ["crash", "fail_accuracy"], 1),
        ("fail_accuracy", 1, ["pass", "eager_fail_to_run"], 125),
        ("fail_accuracy", 0, ["pass", "skipped"], 125),
        ("fail_accuracy", 3, ["pass"], 125),
        ("crash", 1, ["fail_accuracy", "pass"], 125),
        ("crash", 1, ["crash", "pass"], 1),
        ("crash", 2, ["pass"], 130),
    ],
)
def test_exit_codes_for_two_selected_cases(bisect, status, statuses, code):
    cases = [Case("suite", "a"), Case("suite", "b")]
    results = [
        Result(case, (Attempt(Status(name)),), Outcome.PASSED)
        for case, name in zip(cases, statuses, strict=False)
    ]
    run = RunResults(tuple(results), selected=tuple(case.id for case in cases))
    spec = SimpleNamespace(settings=Settings(bisect=bisect), is_red=lambda result: False)
    assert exit_code.decide(status, run, spec, fail_on_flaky=False)[0] == code


@pytest.mark.parametrize(("size", "again"), [("shallow", True), ("full", False)])
def test_a_flaky_rule_for_one_size_reruns_only_that_size(size, again):
    expectation = Expectation(rules_if_smaller={"shallow": Rule(Expect.FLAKY)})
    reruns = Reruns(of_accuracy_failure=expectation.reruns, expectation=expectation)
    attempt = Attempt(Status.FAIL_ACCURACY, size=size)
    assert reruns.follow(Result(Case("suite", "a"), (attempt,), Outcome.FAILED), "") == again


def test_any_name_gets_a_folder_of_its_own_inside_the_root(tmp_path):
    names = ["..", ".", "a/b", "a_b", "a b", "/etc", "x" * 300, "x" * 301, "\udcff"]
    folders = {artifacts.case_folder(tmp_path, Case("s", name)).resolve() for name in names}
    assert len(folders) == len(names)
    for folder in folders:
        assert folder.parent.parent == tmp_path
        folder.mkdir(parents=True)


def test_a_second_run_at_once_keeps_out_of_the_first_ones_evidence(tmp_path):
    case, folder = Case("suite", "model"), tmp_path / "evidence"
    with artifacts.claim(folder, "1", [case]) as first:
        log = artifacts.case_folder(first, case) / "log.txt"
        log.parent.mkdir(parents=True)
        log.touch()
        with artifacts.claim(folder, "2", [case]) as second:
            artifacts.clear(second, case)
    assert log.exists()
    with artifacts.claim(folder, "3", [case]) as third:
        assert first == third == folder


def test_a_remote_workers_stale_copy_of_a_suite_is_not_used(tmp_path):
    model = tmp_path / "model.py"
    model.write_text("new")
    (tmp_path / "_helper.py").write_text("helper")
    (tmp_path / "unrelated.py").touch()
    files = suite_files(str(model))
    assert place_suite(str(model), files, tmp_path / "sent") == str(model)
    model.write_text("old")
    assert place_suite(str(model), files, tmp_path / "sent") == str(tmp_path / "sent/model.py")
    sent = {path.name: path.read_text() for path in (tmp_path / "sent").iterdir()}
    assert sent == {"model.py": "new", "_helper.py": "helper"}


@pytest.mark.parametrize("text", ["16", "16GB", "16 GiB", "16g", "16384MB"])
def test_sizes_of_memory(text):
    assert values.memory(text) == 16 * 2**30
