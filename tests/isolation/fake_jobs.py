"""Stands in for `isolation.jobs`, without torch. A case's model names the function that it runs.

`case.source` is a folder through which the children and the test talk.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.child.subjob import run_subjob
from pytest_e2e_accuracy.result import Attempt, Status, Triage
from pytest_e2e_accuracy.supervision import Holding

GIB = 2**30
preloaded_by = None


def preload(builder):
    global preloaded_by
    preloaded_by = os.getpid()
    if builder == "kills_the_fork_server":
        os._exit(1)


def preload_for_inductor(on_cpu):
    pass


def probe(supervision, case):
    forked = preloaded_by is not None
    if forked and case["builder"] == "crashes_forks":
        ctypes.string_at(0)
    if case["backend"] == "unknown":
        return {"error": "unknown backend", "doubt": ""}
    blind = case["builder"] == "no_driver" or (forked and case["builder"] == "blinds_forks")
    count = 0 if blind else {"one_card": 1, "two_cards": 2}.get(case["device"], 0)
    return {
        "device": case["device"] if count else "cpu",
        "reference_device": "cpu",
        "environment": {"pid": os.getpid()},
        "warnings": [],
        "cards": [(index, 16 * GIB) for index in range(count)],
        "doubt": "it saw no card" if blind else "",
    }


def touch_card(supervision, case):
    if Path(case["source"], f"dead-{supervision.card}").exists():
        raise RuntimeError("fell off the bus")


def check(supervision, case):
    case = Case.from_json(case)
    supervision.enter_phase("build", "tiny")
    need = (12 if case.attention == "large" else 1) * GIB
    cores = supervision.admit(0, need)
    if supervision.card is not None:
        supervision.reserve(need, need, Holding())
    supervision.enter_phase("compiled", "tiny")
    folder = Path(case.source)
    with (folder / f"{case.model}.runs").open("a") as runs:
        print(os.getpid(), file=runs)
    status = globals()[case.model](folder, supervision) or Status.PASS
    facts = {
        "pid": os.getpid(),
        "fork_server": preloaded_by,
        "may_fork": supervision.may_fork,
        "cores": cores,
        "card": supervision.card,
        "card_memory": supervision.card_memory,
        "cwd": os.getcwd(),
        "temp": tempfile.gettempdir(),
        "kernels": os.environ["TORCHINDUCTOR_CACHE_DIR"],
        "triton": os.environ["TRITON_CACHE_DIR"],
    }
    trace = "" if status is Status.PASS else "model.py, line 1"
    return Attempt(status, json.dumps(facts), phase="compiled", traceback=trace).to_json()


def triage(supervision, case, attempt, budget):
    supervision.evidence.joinpath("repro.py").write_text(attempt["status"])
    endings = [
        run_subjob(f"{__name__}:subjob", {"case": {**case, "model": model}}, supervision, timeout)
        for model, timeout in (("segfaults", 30), ("hangs", budget), ("passes", 30))
    ]
    return Triage(notes=[e.value["status"] if e.returned else e.cause for e in endings]).to_json()


def subjob(supervision, case):
    return check(supervision, case)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def pids_of(folder, model):
    path = folder / f"{model}.runs"
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


def passes(folder, supervision):
    print("all is wéll")
    tempfile.mkstemp()


def is_wrong(folder, supervision):
    print("to stdout")
    print("to stderr", file=sys.stderr)
    supervision.evidence.joinpath("output_code.py").write_text("kernel")
    return Status.FAIL_ACCURACY


def segfaults(folder, supervision):
    print("last words")
    ctypes.string_at(0)


def is_killed(folder, supervision):
    os.kill(os.getpid(), signal.SIGKILL)


def exits(folder, supervision):
    sys.exit(0)


def exits_hard(folder, supervision):
    os._exit(0)


def raises(folder, supervision):
    raise KeyError("a bug of ours")


def hangs(folder, supervision):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


def floods(folder, supervision):
    print("first line")
    for _ in range(256):
        os.write(1, b"x" * (2**20 - 1) + b"\n")
    print("last line")
    return Status.FAIL_TO_RUN


def leaves_grandchildren(folder, supervision):
    sleepers = [subprocess.Popen(["sleep", "600"], start_new_session=new) for new in (False, True)]
    (folder / "grandchildren.runs").write_text(" ".join(str(each.pid) for each in sleepers))


def hangs_with_grandchildren(folder, supervision):
    leaves_grandchildren(folder, supervision)
    hangs(folder, supervision)


def waits_for_a_rank(folder, supervision):
    def stuck_rank():
        time.sleep(600)

    if not os.fork():
        with (folder / "grandchildren.runs").open("a") as runs:
            print(os.getpid(), file=runs)
        stuck_rank()
    os.wait()


def leaves_grandchildren_once_and_waits(folder, supervision):
    if not pids_of(folder, "grandchildren"):
        leaves_grandchildren(folder, supervision)
    waits(folder, supervision)


def waits(folder, supervision):
    wait_until((folder / "go").exists)


def waits_then_is_wrong_once(folder, supervision):
    waits(folder, supervision)
    return Status.FAIL_ACCURACY if len(pids_of(folder, "waits_then_is_wrong_once")) == 1 else None


def waits_then_breaks_once(folder, supervision):
    waits(folder, supervision)
    return Status.FAIL_TO_RUN if len(pids_of(folder, "waits_then_breaks_once")) == 1 else None


def runs_out_of_memory(folder, supervision):
    return Status.OOM


def runs_out_of_memory_once(folder, supervision):
    (folder / "go").touch()
    return Status.OOM if len(pids_of(folder, "runs_out_of_memory_once")) == 1 else None


def kills_its_card(folder, supervision):
    (folder / f"dead-{supervision.card}").touch()
    return Status.FAIL_TO_RUN


def waits_then_needs_its_card(folder, supervision):
    waits(folder, supervision)
    return Status.EAGER_FAIL_TO_RUN if (folder / f"dead-{supervision.card}").exists() else None


def kills_its_parent(folder, supervision):
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def dies_while_writing_a_kernel(folder, supervision):
    kernel = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "kernel.so")
    kernel.parent.mkdir(parents=True, exist_ok=True)
    kernel.write_text("half")
    subprocess.Popen(["sleep", "600"])
    is_killed(folder, supervision)


def waits_then_loads_a_kernel(folder, supervision):
    waits(folder, supervision)
    damaged = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "kernel.so").exists()
    return Status.FAIL_TO_RUN if damaged else None


def reads_a_parked_weight(folder, supervision):
    if supervision.may_park:
        supervision.offer("unparked")
        ctypes.string_at(0)


def outgrows_its_estimate(folder, supervision):
    supervision.offer("smaller")
    return None if supervision.sizes_too_large else Status.OOM
