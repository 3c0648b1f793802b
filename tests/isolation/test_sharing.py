"""Cases share cards, cores and kernels, and none fails for what another did."""

import time
from pathlib import Path

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.client import second_tries
from pytest_e2e_accuracy.isolation.job import Circumstances, Ending
from pytest_e2e_accuracy.isolation.supervisor.kernel_cache import KernelCache
from pytest_e2e_accuracy.isolation.system.limits import usable_cores
from pytest_e2e_accuracy.isolation.system.scratch import Scratch
from pytest_e2e_accuracy.result import Attempt, Status
from pytest_e2e_accuracy.supervision import GIB

FIRST_TRY = second_tries.Retry("")


def test_waiting_for_memory_does_not_count_against_the_time_limit(bench):
    bench.settings = {"device": "one_card"}
    holder = bench.start("waits", large=True)
    waiter = bench.threads.submit(bench.run, "passes", large=True, timeout=2)
    time.sleep(3)
    assert not bench.pids("passes")
    bench.go()
    assert holder.result().status is waiter.result().status is Status.PASS
    assert waiter.result().timings["waiting"] > waiter.result().seconds


def test_a_cap_on_card_memory_reaches_the_check(bench):
    bench.attach(card_memory=4 * GIB)
    bench.settings = {"device": "one_card"}
    assert bench.facts(bench.run("passes", large=True))["card_memory"] == 4 * GIB


def test_out_of_memory_beside_others_is_tried_again_alone(bench):
    bench.settings = {"device": "one_card"}
    neighbour = bench.start("waits")
    attempt = bench.run("runs_out_of_memory_once")
    assert attempt.status is neighbour.result().status is Status.PASS
    assert attempt.notes == ("Run again alone: the first try ended in OOM beside other cases.",)
    assert not (bench.folder / "evidence").exists()

    assert bench.run("runs_out_of_memory").status is Status.OOM
    assert len(bench.pids("runs_out_of_memory")) == 1


@pytest.mark.parametrize(
    ("device", "job", "status"),
    [
        ("one_card", "waits_then_breaks_once", Status.PASS),
        ("cpu", "waits_then_breaks_once", Status.FAIL_TO_RUN),
        ("one_card", "waits_then_is_wrong_once", Status.FAIL_ACCURACY),
    ],
)
def test_a_hang_excuses_an_error_on_its_card_and_never_a_wrong_result(bench, device, job, status):
    bench.settings = {"device": device}
    neighbour = bench.start(job)
    assert bench.run("hangs", timeout=1).status is Status.TIMEOUT
    bench.go()
    assert neighbour.result().status is status
    assert len(bench.pids("hangs")) == 1


def test_a_dead_card_is_retired_with_one_message(bench):
    bench.settings = {"device": "two_cards"}
    victim, bystander = bench.start("waits_then_needs_its_card"), bench.start("waits")
    killer = bench.run("kills_its_card")
    bench.go()
    later = [victim.result(), bystander.result(), bench.run("passes")]

    assert killer.status is Status.FAIL_TO_RUN
    assert killer.notes == (
        "Card 0 no longer works, and gets no more cases: RuntimeError: fell off the bus",
    )
    assert [(a.status, bench.facts(a)["card"]) for a in later] == [(Status.PASS, 1)] * 3
    assert "when its card was lost" in later[0].notes[0]
    assert not any("no longer works" in note for attempt in later for note in attempt.notes)

    bench.run("kills_its_card")
    without_a_card = bench.run("is_wrong")
    assert without_a_card.status is Status.CRASH
    assert without_a_card.message == "not run: every card is retired"


def test_only_the_last_case_gets_the_spare_cores(bench):
    assert bench.facts(bench.run("passes"))["cores"] == 1
    bench.machine.expect(1)
    assert bench.facts(bench.run("passes"))["cores"] == usable_cores()


def test_kernels_are_shared_within_the_run_but_not_with_a_rerun(bench, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(bench.folder / "users"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(bench.folder / "users"))
    first, fresh, third = (bench.facts(bench.run("passes", fresh_cache=f)) for f in (0, 1, 0))
    for cache in ("kernels", "triton"):
        assert first[cache] == third[cache] != fresh[cache]
        assert Path(first[cache]).is_relative_to(bench.machine.connection.scratch.root)
        assert not Path(fresh[cache]).parent.exists()


def test_a_half_written_kernel_fails_no_other_case(bench):
    neighbour = bench.start("waits_then_loads_a_kernel")
    assert bench.run("dies_while_writing_a_kernel").status is Status.CRASH
    bench.go()
    assert neighbour.result().status is Status.PASS
    assert "with an empty cache" in neighbour.result().notes[0]
    later = bench.run("waits_then_loads_a_kernel")
    assert (later.status, later.notes) == (Status.PASS, ())


def test_a_kept_cache_outlives_the_run_and_its_damage_fails_no_case(bench):
    kept = bench.folder / "kept"
    bench.attach(cache_dir=kept)
    assert Path(bench.facts(bench.run("passes"))["kernels"]).parent == kept
    (kept / "inductor").mkdir(parents=True)
    (kept / "inductor" / "kernel.so").write_text("half")
    bench.go()
    assert bench.run("waits_then_loads_a_kernel").status is Status.PASS
    bench.machine.close()
    assert (kept / "inductor" / "kernel.so").exists()


def test_the_shared_cache_does_not_grow_without_end(tmp_path):
    cache = KernelCache(Scratch(tmp_path), kept=None, largest=1000)
    for number in range(210):
        with cache.use(fresh=False) as generation:
            (generation.folder / f"{number}.so").write_bytes(bytes(100))
    assert len(list(tmp_path.rglob("*.so"))) == 10


def test_the_kernels_kill_for_memory_is_an_oom_and_is_tried_again_alone():
    around = Circumstances(card=0, shared_machine=True, kernel_killed_for_memory=True)
    attempt = second_tries.attempt_of(Case("s", "m"), Ending(signal=9, phase="eager"), around)
    assert attempt.status is Status.OOM
    retry = second_tries.next_try(FIRST_TRY, attempt, around)
    assert retry.alone == "machine"
    assert second_tries.next_try(retry, attempt, around) is None


@pytest.mark.parametrize(
    "attempt",
    [
        Attempt(Status.OOM, "can never fit", phase=""),
        Attempt(Status.FAIL_ACCURACY),
        Attempt(Status.CRASH, phase="compiled"),
        Attempt(Status.TIMEOUT, phase="compiled"),
    ],
)
def test_a_cases_own_failure_is_not_tried_again(attempt):
    around = Circumstances(card=0, shared_card=True, shared_machine=True)
    assert second_tries.next_try(FIRST_TRY, attempt, around) is None
