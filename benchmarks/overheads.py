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
_FEW = 4


def write_quick_models(folder: Path, count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        (folder / f"quick_{number:04}.py").write_text(_QUICK_MODEL)
    return folder


def case_overhead(count: int, device: str) -> dict[str, float]:
    """The difference between a short and a long run on one worker, which leaves out start-up."""
    few_wall, few_model = _time_quick_cases(_FEW, device)
    many_wall, many_model = _time_quick_cases(_FEW + count, device)
    whole = (many_wall - few_wall) / count
    return {
        "cases": count,
        "seconds_a_case": whole,
        "overhead_seconds_a_case": whole - (many_model - few_model) / count,
        "start_up_seconds": few_wall - _FEW * whole,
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


def _time_quick_cases(count: int, device: str) -> tuple[float, float]:
    """The run's seconds, and those in which a model was being built, run or compiled."""
    with clean_room() as room:
        suite = write_quick_models(room.folder / "quick", count)
        options = [f"--e2e-suite={suite}", f"--e2e-device={device}", "--e2e-mode=training"]
        options += ["--e2e-backend=aot_eager", "--e2e-json=results.json", "--junitxml=results.xml"]
        began = time.monotonic()
        if code := room.run([*PYTEST, *options, "-n1", "-q"]):
            raise SystemExit(f"the quick cases did not all pass: pytest exited with {code}")
        wall = time.monotonic() - began
        results = read_run(room.folder / "results.json").results
    phases = ("build", "eager", "compiled", "reference")
    return wall, sum(result.decisive.timings[phase] for result in results for phase in phases)
