"""What runs in a process of its own to make a script's data, or to try a script."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.hardware import devices
from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.model.instance import seed_everything
from pytest_e2e_accuracy.checker.model.precision import (
    PRECISIONS,
    ROUNDED_DTYPES,
    Precision,
    as_built,
)
from pytest_e2e_accuracy.checker.model.tensors import distinct_tensors
from pytest_e2e_accuracy.checker.reference.float64 import everything_in_float64
from pytest_e2e_accuracy.checker.reference.rounding import random_rounding
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion
from pytest_e2e_accuracy.checker.verdict.limits import limits_of, with_margin
from pytest_e2e_accuracy.supervision import Holding, Supervision
from pytest_e2e_accuracy.torch_compat import configs, inductor, scripts
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError
from pytest_e2e_accuracy.triage.portable import excess
from pytest_e2e_accuracy.triage.repro.capture import plain
from pytest_e2e_accuracy.triage.repro.listing import Listing

FINAL_GRAPHS = "final-graphs.txt"
_SAMPLES = 3
_KEYS_KEPT = 3
_LEAST_EXCESS = 1.5
_BEYOND_ATOMICS = 6
"""On a card, two eager runs differ by rounding even without any draw."""
Data = dict[str, Any]


def try_lines(
    supervision: Supervision,
    case: Data,
    memory: list[int],
    path: str,
    graph: Data,
    lines: list[int],
) -> str:
    """Make the data for a script of some of a graph's lines, and say what is wrong under it."""
    the_case = move_in(supervision, case, memory)
    listing, (start, stop) = Listing(**graph["listing"]), lines
    device = torch.device(the_case.device).type
    dtype = graph["autocast"] and getattr(torch, graph["autocast"].removeprefix("torch."))
    calls = []
    for file in graph["files"]:
        values = dict(zip(listing.parameters, torch.load(file, weights_only=True), strict=True))
        for name, value in values.items():
            if type(value) is torch.Tensor and value.requires_grad:
                values[name] = value.clone()
        autocast = torch.autocast(device, dtype, enabled=bool(dtype))
        with torch.set_grad_enabled(graph["training"]), autocast:
            exec("\n".join(["import torch", *listing.header, *listing.lines[:start]]), values)
        calls.append([plain(values[name]) for name in listing.inputs(start, stop)])
    return _try(Path(path), the_case, {"calls": calls})


def try_model(
    supervision: Supervision, case: Data, memory: list[int], path: str, inputs: str
) -> str:
    the_case = move_in(supervision, case, memory)
    data = {"weights": _weights(the_case), "calls": torch.load(inputs, weights_only=True)}
    return _try(Path(path), the_case, data)


def save_calls(
    supervision: Supervision,
    case: Data,
    memory: list[int],
    path: str,
    calls: str,
    refusals: list[str],
) -> None:
    """Of the calls that eager refuses, only those that the compiled model took."""
    saved = torch.load(calls, weights_only=True)
    chosen = [call for call in saved if call["refusal"] in ("", *refusals)]
    weights = _weights(move_in(supervision, case, memory))
    torch.save({"weights": weights, "calls": chosen}, Path(path).with_suffix(".pt"))


def _weights(case: Case) -> Data:
    seed_everything(case.seed)
    model = importlib.import_module(case.builder).build(case).module
    return dict(model.to(dtype=PRECISIONS[case.dtype].cast).state_dict())


def run_afresh(supervision: Supervision, memory: list[int], path: str) -> Data:
    """As a user would: in a new interpreter, from another folder."""
    _take_room(supervision, *memory)
    with tempfile.TemporaryDirectory() as elsewhere:
        done = subprocess.run(
            [sys.executable, path],
            cwd=elsewhere,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
    return {"code": done.returncode, "output": done.stdout.decode(errors="replace")}


def move_in(supervision: Supervision, case: Data, memory: list[int]) -> Case:
    the_case = Case.from_json(case)
    backends.import_modules(the_case.imports)
    if cores := _take_room(supervision, *memory):
        configs.set_compile_threads(cores)
    devices.claim_card(
        devices.resolve_device(the_case.device), supervision.card, supervision.card_memory
    )
    return the_case


def _take_room(supervision: Supervision, host_bytes: int, card_bytes: int) -> int | None:
    """A script cannot take turns, so it has the card's memory for as long as it runs."""
    cores = supervision.admit(host_bytes, card_bytes)
    if supervision.card is not None:
        supervision.reserve(card_bytes, card_bytes, Holding())
    return cores


def _try(path: Path, case: Case, data: Data) -> str:
    """Keeps only the keys that are plainly wrong, so that a fix turns the script green."""
    data_file = path.with_suffix(".pt")
    torch.save(data, data_file)
    repro = _load(path).Repro()
    eager = repro.run(compiled=False)
    precision = _precision(case, (data, eager))
    criterion = Criterion(precision.unit, case.tolerance)
    if not _draws_as_eager() and _depends_on_draws(repro, eager, criterion):
        return ""  # It would differ from eager with or without a bug.
    expected = _expectations(repro, eager, case, precision, criterion)
    torch.save({**data, "expected": {k: with_margin(e, 4) for k, e in expected.items()}}, data_file)

    def keep_graph(lowering: Any, module: Any) -> None:
        with path.with_name(FINAL_GRAPHS).open("a", encoding="utf-8") as file:
            file.write(lowering.module.code.strip() + "\n\n")

    print(scripts.STARTED, flush=True)
    with ExitStack() as stack:
        with suppress(MovedApiError):  # Then the graph is shown only as it was captured.
            stack.enter_context(inductor.watch_generated_modules(keep_graph))
        try:
            compiled = repro.run(compiled=True)
        except SystemExit as verdict:
            return str(verdict.code)
    excesses = {key: excess(compiled.get(key), limits) for key, limits in expected.items()}
    wrong = [
        key
        for key in sorted(excesses, key=excesses.__getitem__, reverse=True)
        if excesses[key] > _LEAST_EXCESS or compiled[key].dtype != eager[key].dtype
    ][:_KEYS_KEPT]
    if wrong:
        kept = {key: with_margin(expected[key], max(excesses[key], 1)) for key in wrong}
        torch.save({**data, "expected": kept}, data_file)
    return ", ".join(wrong)


def _draws_as_eager() -> bool:
    return bool(configs.current_settings()[configs.of_inductor("fallback_random")])


def _precision(case: Case, values: object) -> Precision:
    if (precision := PRECISIONS[case.dtype]).casts:
        return precision
    dtypes = {tensor.dtype for tensor in distinct_tensors(values)} & {*ROUNDED_DTYPES}
    return replace(as_built(dtypes), mixes=frozenset(ROUNDED_DTYPES))


def _depends_on_draws(repro: Any, eager: Data, criterion: Criterion) -> bool:
    other = repro.run(compiled=False, seed=1)
    limits = {key: limits_of(value, [value], criterion) for key, value in eager.items()}
    return any(excess(other.get(k), e) > _BEYOND_ATOMICS for k, e in limits.items() if e)


def _expectations(
    repro: Any, eager: Data, case: Case, precision: Precision, criterion: Criterion
) -> Data:
    reference, device = eager, devices.indexed(devices.resolve_device(case.device), None)
    wide = devices.resolve_reference_device(case.reference_device, device).type
    # Other draws, or none of some operator in float64, leave eager as the reference.
    if not _draws_as_eager():
        try:
            with everything_in_float64():
                reference = repro.run(compiled=False, dtype=torch.float64, device=wide)
        except (RuntimeError, TypeError) as error:
            if is_trouble(error):
                raise
            print(f"No float64 reference: {error}")
    samples = [eager]
    noisy = wide if torch.float32 in precision.rounded else device.type
    for seed in range(_SAMPLES):
        with random_rounding(precision, seed):
            samples.append(repro.run(compiled=False, device=noisy))
    found = {
        key: limits_of(reference[key], [r[key] for r in samples if key in r], criterion)
        for key in eager
        if key in reference
    }
    return {key: expected for key, expected in found.items() if expected}


def _load(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location("repro", path)
    assert spec is not None
    assert spec.loader is not None
    # Dynamo imports it again, by name.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
