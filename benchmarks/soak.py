"""Many quick cases under random kills: is any lost or doubled, and do memory and files stay flat?

python -m benchmarks.soak --cases 1000
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil

from benchmarks.metering import PYTEST, Room, clean_room
from benchmarks.overheads import finished_cases, write_quick_models
from pytest_e2e_accuracy.isolation.system import processes
from pytest_e2e_accuracy.reports.json_file import read_run

# How often each kind of process is the victim.
_WEIGHTS = {"case": 12, "worker": 2, "fork_server": 1, "supervisor": 1}
_SAMPLE_EVERY = 0.5
# From the second quarter of the run to the last. The controller does keep each case's result.
_GROWTH_ALLOWED = {"resident_mib": 100.0, "temporary_files": 50.0, "temporary_mib": 10.0}


def soak(cases: int, cases_between_kills: float, seed: int) -> dict[str, Any]:
    processes.adopt_orphans()  # So that every process of the run stays in our tree.
    draw = random.Random(seed)
    kills: Counter[str] = Counter()
    samples = []
    with clean_room() as room:
        suite = write_quick_models(room.folder / "quick", cases)
        # The cheapest case that still captures a graph and gets a verdict.
        command = [*PYTEST, f"--e2e-suite={suite}", "--e2e-mode=inference", "--e2e-device=cpu"]
        command += ["--e2e-backend=eager", "--e2e-json=results.json", "--junitxml=results.xml"]
        command += ["--basetemp=pytest-temp"]  # pytest's own, which it keeps after a run.
        began = time.monotonic()
        pytest = room.start([*command, "-q"], quiet=True)
        while pytest.poll() is None:
            time.sleep(_SAMPLE_EVERY)
            roles = _roles(pytest.pid)
            if roles["case"] and roles["worker"]:  # Otherwise they are being replaced.
                samples.append(_sample(room, roles))
            # By progress and not by the clock, or a slow machine would do nothing but restart.
            due = kills.total() < finished_cases(room) / cases_between_kills
            [role] = draw.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
            if due and draw.random() < 0.5 and roles[role] and roles["case"]:
                with contextlib.suppress(psutil.Error):
                    draw.choice(roles[role]).kill()
                    kills[role] += 1
        figures = {"seconds": round(time.monotonic() - began), "exit_code": pytest.returncode}
        figures |= _tally(room, {path.stem for path in suite.glob("*.py")})
        _, alive = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=5)
        figures |= {"processes_left": len(alive), "files_left": len(list(room.temp.rglob("*")))}
        processes.kill_children()
    return {"cases": cases, "kills": dict(kills), **figures, "trend": _trend(samples)}


def faults(figures: dict[str, Any]) -> list[str]:
    names = ("lost", "doubled", "wrong_in_junit", "processes_left", "files_left")
    found = [f"{name}: {figures[name]}" for name in names if figures[name]]
    found += [
        f"{name} grew from {early} to {late}"
        for name, (early, late) in figures["trend"].items()
        if late - early > _GROWTH_ALLOWED[name]
    ]
    if unexpected := figures["statuses"].keys() - {"pass", "crash"}:
        found.append(f"statuses that no kill explains: {sorted(unexpected)}")
    if figures["statuses"].get("crash", 0) > sum(figures["kills"].values()):
        found.append("more crashes than kills")
    if figures["exit_code"] != int("crash" in figures["statuses"]):
        found.append(f"the exit code is {figures['exit_code']}")
    if not figures["kills"] or not figures["trend"]:
        found.append("the run was too short to show anything")
    return found


def _roles(controller: int) -> dict[str, list[psutil.Process]]:
    roles: dict[str, list[psutil.Process]] = defaultdict(list)
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            if process.pid == controller:
                roles["controller"].append(process)
            elif "isolation.supervisor" in command:
                is_keeper = psutil.Process(process.ppid()).cmdline() != process.cmdline()
                roles["keeper" if is_keeper else "supervisor"].append(process)
            elif "isolation.fork_server" in command or "isolation.child" in command:
                # Forks keep their server's command line, but print to a pipe.
                output = os.path.realpath(f"/proc/{process.pid}/fd/1")
                roles["case" if "pipe:" in output else "fork_server"].append(process)
            elif command and process.ppid() == controller:
                roles["worker"].append(process)
    return roles


def _sample(room: Room, roles: dict[str, list[psutil.Process]]) -> dict[str, float]:
    resident, sizes = 0, []
    for role in roles.keys() - {"case"}:
        for process in roles[role]:
            with contextlib.suppress(psutil.Error):
                resident += process.memory_info().rss
    for parent, folders, files in os.walk(room.temp):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                sizes.append(os.lstat(os.path.join(parent, name)).st_size)
    return {
        "resident_mib": resident / 2**20,
        "temporary_files": len(sizes),
        "temporary_mib": sum(sizes) / 2**20,
    }


def _trend(samples: list[dict[str, float]]) -> dict[str, list[float]]:
    """The medians of the second and the last quarter."""
    if not (quarter := len(samples) // 4):
        return {}
    parts = samples[quarter : 2 * quarter], samples[-quarter:]
    return {
        name: [round(statistics.median(sample[name] for sample in part), 1) for part in parts]
        for name in _GROWTH_ALLOWED
    }


def _tally(room: Room, models: set[str]) -> dict[str, Any]:
    results = read_run(room.folder / "results.json").results
    in_json = Counter(result.case.model for result in results)
    junit = ElementTree.parse(room.folder / "results.xml")
    in_junit = Counter(str(case.get("name")) for case in junit.iter("testcase"))
    return {
        "statuses": dict(Counter(str(result.status) for result in results)),
        "lost": sorted(models - in_json.keys()),
        "doubled": sorted(model for model, count in in_json.items() if count > 1),
        "wrong_in_junit": sorted(
            n for n in models | in_junit.keys() if in_junit[n] != (n in models)
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--cases-between-kills", type=float, default=8.0, help="on average")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also save the figures")
    options = parser.parse_args()
    figures = soak(options.cases, options.cases_between_kills, options.seed)
    text = json.dumps(figures, indent=1)
    print(text)
    if options.json:
        options.json.write_text(text)
    if found := faults(figures):
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    main()
