"""How fast the plugin is, against one fresh process a case, one at a time.

python -m benchmarks.throughput compare --cases cpu
python -m benchmarks.throughput compare --cases gpu --side ours --json ours.json
python -m benchmarks.throughput compare --cases gpu --side baseline --sample 5 --json base.json
python -m benchmarks.throughput combine ours.json base.json
python -m benchmarks.throughput overhead
python -m benchmarks.throughput collect
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import overheads
from benchmarks.metering import PYTEST, clean_room, metered
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.reports.json_file import read_run
from pytest_e2e_accuracy.selection.matrix import expand, parse_dtypes, parse_modes
from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite

Side = dict[str, Any]

_CPU_MODELS = """AlbertForMaskedLM BartForCausalLM BertForMaskedLM DistilBertForQuestionAnswering
    DistillGPT2 ElectraForCausalLM OPTForCausalLM T5Small"""
_GPU_MODELS = f"""{_CPU_MODELS} BlenderbotSmallForCausalLM DebertaForMaskedLM TrOCRForCausalLM
    GPT2ForSequenceClassification LayoutLMForMaskedLM MBartForCausalLM PLBartForCausalLM
    RobertaForQuestionAnswering"""
_CASE_SETS = {
    "cpu": {"models": _CPU_MODELS, "device": "cpu", "size": "tiny", "dtype": "float32"},
    "gpu": {"models": _GPU_MODELS, "device": "cuda", "size": "full", "dtype": "float16"},
}
# A plain Supervision leaves torch its default threads and compile workers.
_ONE_CASE = """\
import json, pathlib, sys
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.attempt import check_case
from pytest_e2e_accuracy.supervision import Supervision
attempt = check_case(Case.from_json(json.loads(sys.argv[1])), Supervision())
pathlib.Path("status").write_text(attempt.status)
"""


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    chosen = {
        key: getattr(options, key) or value for key, value in _CASE_SETS[options.cases].items()
    }
    suite = resolve_suite("huggingface")
    if chosen["models"] == "all" or os.path.isfile(chosen["models"]):
        models = model_names(suite, "" if chosen["models"] == "all" else chosen["models"])
    else:
        models = chosen["models"].replace(",", " ").split()
    template = Case(suite.name, "", builder=suite.builder, backend=options.backend)
    template = replace(template, device=chosen["device"], size=chosen["size"])
    return expand(template, models, parse_dtypes(chosen["dtype"]), parse_modes(options.mode))


def time_ours(cases: list[Case], options: argparse.Namespace) -> Side:
    def listed(name: str, separator: str = ",") -> str:
        return separator.join(dict.fromkeys(getattr(case, name) for case in cases))

    names = ("suite", "dtype", "mode", "device", "size", "backend")
    command = [*PYTEST, *(f"--e2e-{name}={listed(name)}" for name in names), "-q"]
    command += ["--e2e-models=models.txt", "--e2e-json=results.json", "--e2e-no-default-rules"]
    with clean_room() as room:
        (room.folder / "models.txt").write_text(listed("model", "\n"))
        with metered() as figures:
            room.run([*command, *shlex.split(options.pytest_args)], options.time_limit)
        if not (room.folder / "results.json").exists():
            raise SystemExit("pytest wrote no results")
        run = read_run(room.folder / "results.json")
    details = ("status", "seconds", "timings", "peak_memory", "notes", "message")
    done = {r.case.id: {name: getattr(r.decisive, name) for name in details} for r in run.results}
    return {"side": "ours", **figures, "cases": done, "environment": run.environment}


def time_baseline(cases: list[Case], options: argparse.Namespace) -> Side:
    done: dict[str, Any] = {}
    deadline = time.monotonic() + (options.time_limit or 1e6)
    with clean_room() as room, metered() as figures:
        for case in sample_of(cases, options.sample, options.offset):
            command = [sys.executable, "-c", _ONE_CASE, json.dumps(case.to_json())]
            if options.baseline_command:
                words = shlex.split(options.baseline_command)
                command = [word.format(**vars(case)) for word in words]
            (status_file := room.folder / "status").write_text("")
            began = time.monotonic()
            code = room.run(command, deadline - began)
            if time.monotonic() > deadline:
                break
            status = status_file.read_text() or f"exit {code}"
            done[case.id] = {"status": status, "seconds": time.monotonic() - began}
            print(f"baseline: {case.id} {status} {time.monotonic() - began:.1f} s", file=sys.stderr)
    return {"side": "baseline", **figures, "cases": done, "command": options.baseline_command}


def sample_of(cases: list[Case], count: int | None, offset: int) -> list[Case]:
    """Spread over the models, with the categories in turn. Each offset gives other cases."""
    if count is None or count >= len(cases):
        return cases
    categories = list(dict.fromkeys(case.category for case in cases))
    models = len(cases) // len(categories)
    return [
        cases[(n + offset) % len(categories) * models + (n * models // count + offset) % models]
        for n in range(count)
    ]


def summarise(sides: list[Side]) -> dict[str, Any]:
    """Several files of one side count as one longer run."""
    if any(side["selected"] != sides[0]["selected"] for side in sides):
        raise SystemExit("these results are not of the same cases")
    summary: dict[str, Any] = {"selected": len(sides[0]["selected"])}
    seconds: dict[str, dict[str, float]] = {}
    for name in ("ours", "baseline"):
        parts = [side for side in sides if side["side"] == name]
        cases = [(key, case) for part in parts for key, case in part["cases"].items()]
        if not cases:
            continue
        seconds[name] = {key: case["seconds"] for key, case in cases}
        # A baseline case that the time limit cut short is left out, with its time.
        timed = parts if name == "ours" else [case for _, case in cases]
        core_seconds = sum(part["seconds"] * part["cores"] for part in parts)
        summary[name] = {
            "cases": len(cases),
            "statuses": dict(Counter(str(case["status"]) for _, case in cases)),
            "seconds": sum(each["seconds"] for each in timed),
            "cases_an_hour": 3600 * len(cases) / sum(each["seconds"] for each in timed),
            "cores": parts[0]["cores"],
            "cores_busy_percent": 100 * sum(part["cpu_seconds"] for part in parts) / core_seconds,
            "peak_host_gib": max(part["peak_host_bytes"] for part in parts) / 2**30,
            "peak_card_gib": max(part["peak_card_bytes"] for part in parts) / 2**30,
        }
    if len(seconds) == 2:
        summary["ratio"] = summary["ours"]["cases_an_hour"] / summary["baseline"]["cases_an_hour"]
        ours, sample = seconds["ours"], seconds["baseline"]
        if len(sample) < len(ours) and sample.keys() <= ours.keys():
            # By our own times, a sample may be heavier or lighter than the average case.
            weight = (
                sum(ours[key] for key in sample) / len(sample) / (sum(ours.values()) / len(ours))
            )
            summary["ratio_corrected_for_sample"] = summary["ratio"] / weight
            summary["sample"] = list(sample)
    return summary


def compare(options: argparse.Namespace) -> dict[str, Any]:
    cases = chosen_cases(options)
    selected = [f"{case.id} {case.device} {case.size} {case.backend}" for case in cases]
    timers = {"ours": time_ours, "baseline": time_baseline}
    wanted = [timer for name, timer in timers.items() if options.side in (name, "both")]
    sides = [{**timer(cases, options), "selected": selected} for timer in wanted]
    return {"summary": summarise(sides), "sides": sides}


def combine(options: argparse.Namespace) -> dict[str, Any]:
    sides = [side for path in options.files for side in json.loads(path.read_text())["sides"]]
    return {"summary": summarise(sides), "sides": sides}


def show(figures: dict[str, Any], indent: str = "") -> None:
    for name, value in figures.items():
        label = indent + name
        if isinstance(value, dict):
            print(label)
            show(value, indent + "  ")
        else:
            print(f"{label:32}{value:.2f}" if isinstance(value, float) else f"{label:32}{value}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def command(name: str, about: str, measure: Any) -> Any:
        sub = commands.add_parser(name, help=about)
        sub.set_defaults(measure=measure)
        sub.add_argument("--json", type=Path, help="also save the figures, with each case's")
        return sub.add_argument

    add = command("compare", "cases an hour, busy cores and peak memory, both ways", compare)
    add("--cases", choices=_CASE_SETS, default="cpu", help="16 tiny cases, or 32 at full size")
    add("--models", help="in place of the set's: a comma list, a list file, or all")
    for name in ("dtype", "device", "size"):
        add(f"--{name}", help="in place of the set's")
    add("--mode", default="both")
    add("--backend", default="inductor")
    add("--side", choices=("both", "ours", "baseline"), default="both")
    add("--sample", type=int, metavar="N", help="time the baseline on N of the cases")
    add("--offset", type=int, default=0, help="take another sample, to combine with the first")
    add("--baseline-command", help="run for each case, with {model} {dtype} {mode} {device} {size}")
    add("--pytest-args", default="", help="more options for our side, as one string")
    add("--time-limit", type=float, metavar="SECONDS", help="stop a side, and keep what it did")
    add = command("combine", "the figures of sides that were saved apart", combine)
    add("files", type=Path, nargs="+")
    add = command(
        "overhead",
        "seconds a case outside building, running and compiling the model",
        lambda options: {"summary": overheads.case_overhead(options.count, options.device)},
    )
    add("--count", type=int, default=60)
    add("--device", default="auto")
    add = command(
        "collect",
        "seconds for --collect-only",
        lambda options: {"summary": overheads.collection(options.repeats)},
    )
    add("--repeats", type=int, default=5)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    figures = options.measure(options)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))
    show(figures["summary"])


if __name__ == "__main__":
    main()
