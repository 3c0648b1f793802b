"""What these benchmarks share: choosing cases, running each in a process, saving figures."""

from __future__ import annotations

import argparse
import gzip
import importlib
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

# Before torch is imported, or a forked child could not use CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# As in a night: threads that spin while they wait take the cores of the other cases.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

from pytest_e2e_accuracy import Workload, check
from pytest_e2e_accuracy.case import DTYPES, MODES, Case
from pytest_e2e_accuracy.checker import pipeline
from pytest_e2e_accuracy.checker.compile.compilation import Compilation
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.failures import failed_attempt
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.instance import seed_everything
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.progress import Progress
from pytest_e2e_accuracy.checker.randomness.torch_state import float32_products
from pytest_e2e_accuracy.isolation.child import jobs
from pytest_e2e_accuracy.isolation.system.limits import usable_cores
from pytest_e2e_accuracy.result import Attempt
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.textfile import replace_file
from pytest_e2e_accuracy.torch_compat import dynamo
from pytest_e2e_accuracy.variants import obstacle

Record = dict[str, Any]
_BUILDERS = {
    "huggingface": "pytest_e2e_accuracy.suites.huggingface",
    "timm_models": "pytest_e2e_accuracy.suites.timm_models",
    "convolutional": "benchmarks.verdict.convolutional",
    "blocks": "benchmarks.verdict.blocks",
}


def parser(description: str | None, models: Sequence[str]) -> argparse.ArgumentParser:
    def names(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "folder", type=Path, help="for the figures; cases found there are not rerun"
    )
    parser.add_argument("--models", type=names, default=list(models))
    parser.add_argument("--suite", choices=_BUILDERS, default="huggingface")
    parser.add_argument("--dtypes", type=names, default=list(DTYPES))
    parser.add_argument("--modes", type=names, default=list(MODES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=usable_cores())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    return parser


def run(
    options: argparse.Namespace,
    measure: Callable[[Case], Iterable[Record]],
    variants: Sequence[str] = ("",),
) -> None:
    base = Case(options.suite, "", builder=_BUILDERS[options.suite], seed=options.seed)
    cases = [
        replace(base, model=model, dtype=dtype, mode=mode, device=options.device, size=options.size)
        for mode in options.modes
        for model in options.models
        for dtype in options.dtypes
    ]
    cases = [replace(case, variant=variant) for case in cases for variant in variants]
    cases = [
        case for case in cases if not obstacle(case) and not _path(options.folder, case).exists()
    ]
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


def _save(measure: Callable[[Case], Iterable[Record]], case: Case, folder: Path) -> None:
    """A case that is stopped keeps its records so far. They count until it has run again."""
    start = time.monotonic()
    common = {
        "model": case.model,
        "dtype": case.dtype,
        "mode": case.mode,
        "variant": case.variant,
        "torch": torch.__version__,
    }
    records, whole = list[Record](), _path(folder, case)
    unfinished = whole.with_name(f"unfinished-{whole.name}")

    def write() -> None:
        replace_file(unfinished, [gzip.compress(json.dumps(records).encode())])

    write()
    for record in measure(case):
        records.append(common | record)
        write()
    unfinished.replace(whole)
    print(f"{case.id}: {time.monotonic() - start:.0f} s", flush=True)


def workload_of(case: Case) -> Workload:
    seed_everything(case.seed)
    return importlib.import_module(case.builder).build(case)


@contextmanager
def one_compilation(case: Case, evidence: Path | None = None) -> Iterator[Compiler]:
    """Inductor, as `check` sets it up, for many checks that differ in values alone."""
    with dynamo.fresh_compiler(), float32_products(PRECISIONS[case.dtype].tf32):
        yield Compiler(Compilation(proves=True), Supervision(evidence), Turns())


def plan_of(case: Case, workload: Workload | None = None) -> Plan:
    workload = workload or workload_of(case)
    plan = Plan.of(workload, case, Compilation(proves=True), torch.device(case.device))
    return pipeline.with_variants(plan, "")


def judged(plan: Plan, run_compiled: Callable[[Plan], CompiledRun]) -> Attempt:
    progress = Progress(Supervision(), None)
    progress.start(plan)
    try:
        attempt = pipeline.carry_out(plan, run_compiled, progress)
    except Exception as error:
        attempt = failed_attempt(error, progress.current_phase)
    return progress.completed(attempt, plan.calls[0].seed // 1000)


def checked(case: Case, workload: Workload, backend: Any = "inductor") -> Attempt:
    settings = {
        name: getattr(case, name) for name in ("dtype", "mode", "device", "seed", "variant")
    }
    return check(workload, backend=backend, **settings).attempt
