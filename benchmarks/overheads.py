"""What the plugin itself costs: for each case, and to collect. `throughput` has the commands."""

from __future__ import annotations

import statistics
import time
from pathlib import Path

from benchmarks.metering import PYTEST, clean_room
from pytest_e2e_accuracy.case import DTYPES, MODES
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


def write_quick_models(folder: Path, count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        (folder / f"quick_{number:04}.py").write_text(_QUICK_MODEL)
    return folder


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
