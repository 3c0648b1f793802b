"""Whatever a child does costs its own case and nothing else."""

import os
from pathlib import Path

import pytest

from pytest_e2e_accuracy.attribution import OUR_ERROR
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Attempt, Status


@pytest.fixture(params=["fork", "spawn"])
def start_method(request, monkeypatch):
    monkeypatch.setenv("E2E_ACCURACY_SPAWN", str(int(request.param == "spawn")))
    return request.param


def test_each_case_has_a_process_of_its_own_and_leaves_nothing(bench, start_method, monkeypatch):
    first = bench.run("passes")
    monkeypatch.chdir(bench.folder)
    printed = []
    second = bench.run("passes", on_output=printed.append)

    assert first.status is second.status is Status.PASS
    one, two = bench.facts(first), bench.facts(second)
    assert len({one["pid"], two["pid"], os.getpid()}) == 3
    assert one["fork_server"] == two["fork_server"]
    assert (one["fork_server"] is None) == (start_method == "spawn")
    assert one["may_fork"] == (start_method == "fork")
    assert two["cwd"] == str(bench.folder)
    assert "".join(printed) == "all is wéll\n"
    assert first.seconds > 0
    assert first.peak_memory["host"] > 2**20
    assert not Path(one["temp"]).exists()
    assert not first.artifacts
    assert not (bench.folder / "evidence").exists()


def test_a_failure_leaves_its_evidence(bench):
    attempt = bench.run("is_wrong")
    assert {path.name: path.read_text() for path in Path(attempt.artifacts).iterdir()} == {
        "log.txt": "to stdout\nto stderr\n",
        "traceback.txt": "model.py, line 1",
        "output_code.py": "kernel",
    }
    assert attempt.output_tail == "to stdout\nto stderr"
    assert Path(bench.run("passes", keep_evidence=True).artifacts, "log.txt").exists()


def test_evidence_that_cannot_be_saved_does_not_cost_the_result(bench):
    (bench.folder / "evidence").write_text("a file is in the way")
    attempt = bench.run("is_wrong")
    assert attempt.status is Status.FAIL_ACCURACY
    assert not attempt.artifacts
    assert "not saved" in attempt.notes[0]


def test_every_way_to_die_is_a_crash_that_names_its_cause(bench, start_method):
    causes = {
        "segfaults": "killed by SIGSEGV in the compiled phase\nLast output: last words",
        "is_killed": "killed by SIGKILL in the compiled phase",
        "exits": "exited with code 0 and no result in the compiled phase",
        "exits_hard": "exited with code 0 and no result in the compiled phase",
        "raises": f"{OUR_ERROR}: KeyError: 'a bug of ours' in the compiled phase",
    }
    attempts = {model: bench.run(model) for model in causes}
    assert {model: attempt.message for model, attempt in attempts.items()} == causes
    assert {(a.status, a.phase, a.size) for a in attempts.values()} == {
        (Status.CRASH, "compiled", "tiny")
    }
    assert "in segfaults" in attempts["segfaults"].output_tail
    assert "child.py" not in attempts["segfaults"].output_tail
    assert bench.run("passes").status is Status.PASS


def test_a_hang_is_killed_with_all_that_it_started_and_shows_where_it_was(bench):
    attempt = bench.run("hangs_with_grandchildren", timeout=2)
    assert attempt.status is Status.TIMEOUT
    assert attempt.message == "no result after 2 s in the compiled phase"
    assert "in hangs" in attempt.output_tail
    bench.wait_until_gone(*bench.pids("hangs_with_grandchildren"), *bench.pids("grandchildren"))


def test_a_hang_shows_where_its_forks_were_too(bench):
    attempt = bench.run("waits_for_a_rank", timeout=2)
    assert attempt.status is Status.TIMEOUT
    assert "in stuck_rank" in Path(attempt.artifacts, "log.txt").read_text()
    bench.wait_until_gone(*bench.pids("grandchildren"))


def test_grandchildren_neither_delay_nor_outlive_a_case(bench):
    neighbour = bench.start("waits")
    assert bench.run("leaves_grandchildren").status is Status.PASS
    bench.wait_until_gone(*bench.pids("grandchildren"))
    bench.go()
    assert neighbour.result().status is Status.PASS


def test_a_flood_of_output_keeps_both_ends(bench):
    attempt = bench.run("floods")
    log = Path(attempt.artifacts, "log.txt").read_bytes()
    assert len(log) < 33 * 2**20
    assert log.startswith(b"first line\n")
    assert log.endswith(b"last line\n")
    assert b"bytes of output left out" in log
    assert len(attempt.output_tail) < 1000


def test_the_probe_runs_once_and_its_errors_are_the_users(bench):
    probe = bench.machine.probe(bench.case())
    resolved = bench.case("another", device=probe.device, reference_device="cpu", dtype="float16")
    assert bench.attach(owner=False).probe(resolved) == probe
    with pytest.raises(InputError, match="unknown backend"):
        bench.machine.probe(bench.case(backend="unknown"))


@pytest.mark.parametrize(
    ("builder", "cause"),
    [
        ("crashes_forks", "SIGSEGV"),
        ("blinds_forks", "saw no card"),
        ("kills_the_fork_server", "fork server died"),
    ],
)
def test_the_run_spawns_where_forking_fails(bench, builder, cause):
    bench.settings = {"builder": builder, "device": "one_card"}
    [warning] = bench.machine.probe(bench.case()).warnings
    assert cause in warning
    facts = bench.facts(bench.run("passes"))
    assert (facts["fork_server"], facts["card"]) == (None, 0)


def test_a_card_that_is_missing_either_way_is_no_reason_to_spawn(bench):
    bench.settings = {"builder": "no_driver"}
    assert not bench.machine.probe(bench.case()).warnings
    assert bench.facts(bench.run("passes"))["fork_server"]


def test_triage_survives_the_jobs_that_it_starts(bench, start_method):
    evidence = bench.folder / "triage"
    attempt = Attempt(Status.FAIL_ACCURACY)
    triage = bench.machine.triage(bench.case(), attempt, budget=1, evidence=evidence)
    assert triage.notes == ["killed by SIGSEGV", "no result after 1 s", "pass"]
    assert (evidence / "repro.py").read_text() == "fail_accuracy"


def test_a_scratch_folder_that_takes_no_files_fails_the_case_with_the_cause(bench):
    assert bench.run("passes").status is Status.PASS
    temp = bench.machine.connection.scratch.shared_temp
    moved = temp.rename(bench.folder / "moved")
    attempt = bench.run("passes")
    assert attempt.status is Status.CRASH
    assert attempt.message.startswith("no process could be started: [Errno 2]")
    moved.rename(temp)
    assert bench.run("passes").status is Status.PASS
