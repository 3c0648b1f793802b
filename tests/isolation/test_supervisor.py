"""The run survives the death of its helpers, and they do not survive the run."""

import os
import signal
import stat
import subprocess
import sys
import time

import psutil
import pytest

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.client.connection import RunStopped
from pytest_e2e_accuracy.isolation.system.scratch import Scratch
from pytest_e2e_accuracy.result import Status
from tests.isolation.fake_jobs import wait_until

CLIENT = """
import pathlib, sys
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.system.limits import Limits
from pytest_e2e_accuracy.isolation.client.machine import Machine

run_id, folder, role = sys.argv[1:]
jobs = "tests.isolation.fake_jobs"
machine = Machine.attach(run_id, Limits(), owner=role == "owner", jobs=jobs)
assert "torch" not in sys.modules
case = Case("fake", "hangs_with_grandchildren", source=folder)
machine.run(case, timeout=600, evidence=pathlib.Path(folder, "evidence"))
"""


@pytest.fixture
def start_client(bench, pytestconfig):
    started = []

    def start(role):
        command = [sys.executable, "-c", CLIENT, bench.run_id, bench.folder, role]
        started.append(subprocess.Popen(command, cwd=pytestconfig.rootpath))
        wait_until(lambda: bench.pids("grandchildren"))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_nothing_outlives_a_killed_owner(bench, start_client):
    owner = start_client("owner")
    family = [process.pid for process in psutil.Process(owner.pid).children(recursive=True)]
    assert len(family) == 6  # The keeper, the supervisor, the fork server, the case and its two.
    owner.kill()
    bench.wait_until_gone(*family)
    assert not Scratch.of_run(bench.run_id).root.exists()


def test_a_killed_worker_takes_its_case_along_and_frees_its_seat(bench, start_client):
    bench.attach(cases_per_card=1)
    start_client("worker").kill()
    bench.wait_until_gone(*bench.pids("hangs_with_grandchildren"), *bench.pids("grandchildren"))
    assert bench.run("passes").status is Status.PASS
    ours = bench.machine.connection  # The seat and the folder are freed by two threads.
    wait_until(lambda: list(ours.scratch.root.glob("client-*")) == [ours.folder])


def test_workers_stop_when_the_owner_closes(bench):
    owner, busy, idle = bench.attach(), bench.attach(owner=False), bench.attach(owner=False)
    running = bench.start("hangs", machine=busy)
    owner.close()
    assert isinstance(running.exception(), RunStopped)
    with pytest.raises(RunStopped):
        bench.run("passes", machine=idle)
    bench.wait_until_gone(*bench.pids("hangs"), owner.connection.supervisor_pid)


def test_without_an_owner_the_last_client_ends_the_run(bench):
    clients = list(bench.threads.map(lambda _: bench.attach(owner=False), range(6)))
    [supervisor] = {client.connection.supervisor_pid for client in clients}
    assert stat.S_IMODE(clients[0].connection.scratch.root.stat().st_mode) == 0o700
    for client in clients[1:]:
        client.close()
    assert bench.run("passes", machine=clients[0]).status is Status.PASS
    assert clients[0].connection.supervisor_pid == supervisor
    clients[0].close()
    bench.wait_until_gone(supervisor)


def test_a_dead_fork_server_costs_no_case(bench):
    server = bench.facts(bench.run("passes"))["fork_server"]
    running = bench.start("waits")
    os.kill(server, signal.SIGKILL)
    assert bench.facts(bench.run("passes"))["fork_server"] not in (server, None)
    bench.go()
    assert (running.result().status, running.result().notes) == (Status.PASS, ())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_dead_supervisor_takes_its_children_along_and_is_replaced(bench, number):
    server = bench.facts(bench.run("passes"))["fork_server"]
    running = bench.start("leaves_grandchildren_once_and_waits")
    wait_until(lambda: bench.pids("grandchildren"))
    [child] = bench.pids("leaves_grandchildren_once_and_waits")
    os.kill(bench.machine.connection.supervisor_pid, number)
    bench.wait_until_gone(server, child, *bench.pids("grandchildren"))
    bench.go()
    assert running.result().status is Status.PASS
    assert "supervisor was killed" in running.result().notes[0]
    assert len(list(bench.machine.connection.scratch.root.glob("work-*"))) == 2


def test_a_dead_keeper_costs_nothing(bench):
    running = bench.start("waits")
    keeper = psutil.Process(bench.machine.connection.supervisor_pid).parent()
    assert keeper.ppid() == os.getpid()
    keeper.kill()
    bench.go()
    assert (running.result().status, running.result().notes) == (Status.PASS, ())


def test_a_case_that_kills_the_supervisor_every_time_is_a_crash(bench):
    attempt = bench.run("kills_its_parent")
    assert attempt.status is Status.CRASH
    assert "supervises the cases was killed" in attempt.message
    assert bench.run("passes").status is Status.PASS


def test_files_and_descriptors_do_not_pile_up(bench):
    def holdings():
        for model in ("passes", "is_killed", "dies_while_writing_a_kernel", "is_wrong", "passes"):
            bench.run(model)
        supervisor = psutil.Process(bench.machine.connection.supervisor_pid)
        wait_until(lambda: supervisor.num_threads() == 2)
        [server] = supervisor.children()
        files = list(bench.machine.connection.scratch.root.rglob("*"))
        return len(files), supervisor.num_fds(), server.num_fds(), psutil.Process().num_fds()

    assert holdings() == holdings()


def test_a_folder_that_others_can_write_is_refused(bench):
    root = Scratch.of_run(bench.run_id).root
    root.mkdir()
    root.chmod(0o777)
    with pytest.raises(InputError, match="not a private folder"):
        bench.attach()
    root.rmdir()


def test_only_abandoned_folders_of_other_runs_are_removed(bench):
    abandoned, live, recent = (Scratch.of_run(name) for name in ("abandoned", "live", "recent"))
    for scratch in (abandoned, live, recent):
        scratch.create()
    lock = live.try_lock()
    for scratch in (abandoned, live):
        os.utime(scratch.root, (0, time.time() - 7200))
    recent.remove_abandoned_siblings()
    assert [scratch.root.exists() for scratch in (abandoned, live, recent)] == [False, True, True]
    os.close(lock)
    live.remove()
    recent.remove()
