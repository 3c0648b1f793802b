"""What the two benchmarks share: choosing cases, running each in a process, saving figures."""

from __future__ import annotations

import argparse
import gzip
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

# Before torch is imported, or a forked child could not use CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch

from pytest_e2e_accuracy.case import DTYPES, MODES, Case
from pytest_e2e_accuracy.checker.hardware import devices
from pytest_e2e_accuracy.checker.model.step import Observation, seed_everything
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion, Evidence
from pytest_e2e_accuracy.checker.verdict.judge import judge
from pytest_e2e_accuracy.isolation.child import jobs
from pytest_e2e_accuracy.isolation.system.limits import usable_cores
from pytest_e2e_accuracy.result import Finding, Verdict
from pytest_e2e_accuracy.suites import huggingface

Record = dict[str, Any]


def parser(description: str | None, models: Sequence[str]) -> argparse.ArgumentParser:
    def names(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "folder", type=Path, help="for the figures; cases found there are not rerun"
    )
    parser.add_argument("--models", type=names, default=list(models))
    parser.add_argument("--dtypes", type=names, default=list(DTYPES))
    parser.add_argument("--modes", type=names, default=list(MODES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--raw", action="store_true", help="save every key's figures, for retune")
    return parser


def run(options: argparse.Namespace, measure: Callable[[Case], list[Record]]) -> None:
    base = Case("huggingface", "", builder=huggingface.__name__, seed=options.seed)
    cases = [
        replace(base, model=model, dtype=dtype, mode=mode, device=options.device, size=options.size)
        for mode in options.modes
        for model in options.models
        for dtype in options.dtypes
    ]
    cases = [case for case in cases if not _path(options.folder, case).exists()]
    deadline = time.monotonic() + options.seconds
    options.folder.mkdir(parents=True, exist_ok=True)
    if cases:
        jobs.preload(base.builder)
        jobs.preload_for_inductor(on_cpu=options.device == "cpu")
    running: dict[Any, Any] = {}
    while (cases or running) and time.monotonic() < deadline:
        while cases and len(running) < options.workers:
            arguments = (measure, case := cases.pop(0), options.folder)
            child = multiprocessing.get_context("fork").Process(target=_save, args=arguments)
            child.start()
            running[child.sentinel] = child, case
        for sentinel in wait(running, timeout=1):
            child, case = running.pop(sentinel)
            child.join()
            if child.exitcode:
                print(f"{case.id}: NO FIGURES, exit code {child.exitcode}", flush=True)
    for child, _ in running.values():
        child.kill()
    if cases or running:
        print(f"Out of time, with {len(cases) + len(running)} cases left.")


def load(folder: Path) -> Iterator[Record]:
    for path in sorted(folder.glob("*.json.gz")):
        yield from json.loads(gzip.decompress(path.read_bytes()))


def _path(folder: Path, case: Case) -> Path:
    return folder / f"{case.category}-{case.model.replace('/', '-')}.json.gz"


def _save(measure: Callable[[Case], list[Record]], case: Case, folder: Path) -> None:
    start = time.monotonic()
    common = {
        "model": case.model,
        "dtype": case.dtype,
        "mode": case.mode,
        "torch": torch.__version__,
    }
    records = [common | record for record in measure(case)]
    _path(folder, case).write_bytes(gzip.compress(json.dumps(records).encode()))
    print(f"{case.id}: {time.monotonic() - start:.0f} s", flush=True)


def rehearsed_subject(case: Case) -> Subject:
    device = devices.claim_card(devices.resolve_device(case.device), None, None)
    seed_everything(case.seed)
    subject = Subject.of(huggingface.build(case), case, device, device)
    subject.rehearse()
    return subject


class KeptRuns(ReferenceRuns):
    """Runs each once, however many compiled runs are judged against them."""

    @cached_property
    def _kept(self) -> dict[object, Observation]:
        return {}

    def _keep(self, name: object, make: Callable[[], Observation]) -> Observation:
        if name not in self._kept:
            self._kept[name] = make()
        return self._kept[name]

    def reference(self) -> Observation:
        return self._keep("reference", super().reference)

    def eager(self, repetition: int = 0) -> Observation:
        return self._keep(("eager", repetition), super().eager)

    def rounded(self, sample: int) -> Observation:
        rounded = super().rounded
        return self._keep(sample, lambda: rounded(sample))


@dataclass(frozen=True)
class _Collecting(Criterion):
    """Suspects every key to the end, so that all of its figures are measured."""

    collected: list[Evidence] = field(default_factory=list)

    def first_look(self, evidence: Evidence) -> None:
        self.collected.append(evidence)

    def second_look(self, evidence: Evidence) -> Finding:
        return Finding(evidence.key, evidence.kind, Verdict.FAIL, error=1.0)


def raw_figures(
    observations: Sequence[Observation], reference_runs: Sequence[ReferenceRuns]
) -> list[Record]:
    criterion = _Collecting(unit=1.0)
    for observation, runs in zip(observations, reference_runs, strict=True):
        judge([observation], [runs], criterion)
    return [vars(evidence) for evidence in criterion.collected]
