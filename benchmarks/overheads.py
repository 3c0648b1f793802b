"""What the plugin itself costs. `throughput` has the commands for each case and for collecting.

python -m benchmarks.overheads unrelated
python -m benchmarks.overheads stop
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.metering import PYTEST, Room, clean_room
from pytest_e2e_accuracy.case import DTYPES, MODES
from pytest_e2e_accuracy.isolation.system import processes
from pytest_e2e_accuracy.reports.json_file import read_run
from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite

_QUICK_MODEL = """\
import torch


def build():
    return torch.nn.Linear(4, 3), (torch.randn(2, 4),)
"""
_STOPWATCH = """\
import os, time


def pytest_runtest_logfinish(nodeid):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        with open("finished.txt", "a") as file:
            print(nodeid, time.time(), file=file)
"""
_PHASES = ("build", "eager", "compiled", "reference")
_PLUGIN = "pytest_e2e_accuracy.plugin"
_WAYS_TO_STOP = {
    "ctrl_c": (os.killpg, signal.SIGINT),
    "sigterm": (os.kill, signal.SIGTERM),
    "sigterm_to_the_group": (os.killpg, signal.SIGTERM),
    "kill_9": (os.kill, signal.SIGKILL),
}


def write_quick_models(folder: Path, count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        (folder / f"quick_{number:04}.py").write_text(_QUICK_MODEL)
    return folder


def finished_cases(room: Room) -> int:
    """So far. It only counts lines, since the file may be read in the middle of a write."""
    path = room.folder / "results.json"
    return path.read_bytes().count(b'\n{"id"') if path.exists() else 0


def case_overhead(count: int, device: str) -> dict[str, float]:
    """From the first result to the last on one worker, less the time spent on the models."""
    with clean_room() as room:
        suite = write_quick_models(room.folder / "quick", count + 1)
        (room.folder / "conftest.py").write_text(_STOPWATCH)
        options = [f"--e2e-suite={suite}", f"--e2e-device={device}", "--e2e-mode=training"]
        options += ["--e2e-backend=aot_eager", "--e2e-json=results.json", "--junitxml=results.xml"]
        began = time.time()
        if code := room.run([*PYTEST, *options, "-n1", "-q"]):
            raise SystemExit(f"the quick cases did not all pass: pytest exited with {code}")
        results = read_run(room.folder / "results.json").results
        lines = (room.folder / "finished.txt").read_text().splitlines()
    (first, first_end), *_, (_, last_end) = (line.split() for line in lines)
    timings = [result.decisive.timings for result in results if result.case.id != first]
    on_models = sum(timing[phase] for timing in timings for phase in _PHASES)
    seconds = float(last_end) - float(first_end)
    return {
        "cases": count,
        "seconds_to_first_result": float(first_end) - began,
        "seconds_a_case": seconds / count,
        "overhead_seconds_a_case": (seconds - on_models) / count,
    }


def collection(repeats: int) -> dict[str, float]:
    """The median time of the whole command, on the shipped matrix and on ten times as much."""
    names = model_names(resolve_suite("huggingface"))
    command = [*PYTEST, "--e2e-suite=huggingface", "--e2e-dtype=all", "--collect-only", "-q"]
    figures: dict[str, float] = {"cases": len(names) * len(DTYPES) * len(MODES)}
    with clean_room() as room:
        tenfold = room.folder / "tenfold.txt"
        tenfold.write_text("".join(f"{name}{n or ''}\n" for n in range(10) for name in names))
        for name, extra in (("seconds", []), ("tenfold_seconds", [f"--e2e-models={tenfold}"])):
            times = []
            for _ in range(repeats):
                began = time.monotonic()
                if code := room.run([*command, *extra], quiet=True):
                    raise SystemExit(f"--collect-only exited with {code}")
                times.append(time.monotonic() - began)
            figures[name] = statistics.median(times)
    return figures


def unrelated_run(pairs: int) -> dict[str, float]:
    """The CPU time that being installed adds to a run of one empty test, in alternating runs."""
    times: dict[str, list[float]] = {_PLUGIN: [], f"no:{_PLUGIN}": []}
    with clean_room() as room:
        (room.folder / "test_nothing.py").write_text("def test_nothing(): pass")
        # Other plugins take far longer to load, and their noise would hide ours.
        room.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        room.environ["PYTHONPYCACHEPREFIX"] = str(room.folder / "bytecode")
        room.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        for _ in range(pairs + 1):  # The first pair fills the caches of bytecode.
            for plugin, spent in times.items():
                process = room.start([sys.executable, "-m", "pytest", "-p", plugin], quiet=True)
                _, status, usage = os.wait4(process.pid, 0)
                process.returncode = status
                if status:
                    raise SystemExit(f"pytest failed with -p {plugin}")
                spent.append(1000 * (usage.ru_utime + usage.ru_stime))
    with_it, without = (spent[1:] for spent in times.values())
    added = [one - other for one, other in zip(with_it, without, strict=True)]
    return {
        "pairs": pairs,
        "ms_without": statistics.median(without),
        "ms_added": statistics.mean(added),
        "ms_added_standard_error": statistics.stdev(added) / pairs**0.5,
    }


def stopping() -> dict[str, float]:
    """Seconds from a signal in the middle of a run until its last process has gone."""
    processes.adopt_orphans()  # So that every process of the run stays in our tree.
    options = ["--e2e-device=cpu", "--e2e-backend=aot_eager", "--e2e-json=results.json"]
    options += ["--junitxml=results.xml", "--e2e-html=results.html"]
    figures = {}
    for name, (send, number) in _WAYS_TO_STOP.items():
        with clean_room() as room:
            suite = write_quick_models(room.folder / "quick", 100)
            pytest = subprocess.Popen(
                [*PYTEST, f"--e2e-suite={suite}", *options],
                cwd=room.folder,
                env=room.environ,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
                # A job that a shell starts in the background inherits an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            while finished_cases(room) < 2:
                if pytest.poll() is not None:
                    raise SystemExit(f"pytest exited with {pytest.returncode} before any signal")
                time.sleep(0.1)
            began = time.monotonic()
            send(pytest.pid, number)
            pytest.wait()
            while family := psutil.Process().children():
                psutil.wait_procs(family, timeout=0.02)
            figures[f"{name}_seconds"] = time.monotonic() - began
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("unrelated", "stop"))
    parser.add_argument("--pairs", type=int, default=40, help="of unrelated runs")
    parser.add_argument("--json", type=Path, help="also save the figures")
    options = parser.parse_args()
    figures = stopping() if options.what == "stop" else unrelated_run(options.pairs)
    text = json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=1)
    print(text)
    if options.json:
        options.json.write_text(text)


if __name__ == "__main__":
    main()
