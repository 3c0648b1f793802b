"""Runs `--e2e-triage` on known bugs, each from a cold cache, and prints what it named.

    python -m benchmarks.triage_examples bugs      # the six real bugs in tests/compiler_bugs
    python -m benchmarks.triage_examples deberta   # a fault planted in a layer-norm backward kernel
    python -m benchmarks.triage_examples smoke     # the same fault in a small model, with the log

Other options go to pytest, such as `--e2e-size=shallow` or `--e2e-triage-budget=240`.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from pytest_e2e_accuracy.reports.json_file import read_run
from pytest_e2e_accuracy.reports.phrases import triage_facts
from pytest_e2e_accuracy.result import Triage

ROOT = Path(__file__).parents[1]
_PLANT = "--e2e-import=tests.triage.faults.layer_norm_tail"
_MARK = "planted fault"


@dataclass(frozen=True)
class Example:
    name: str
    options: tuple[str, ...]
    stage: str
    module: str

    def is_answered_by(self, triage: Triage) -> bool:
        if (triage.stage, triage.module) != (self.stage, self.module) or not triage.repro:
            return False
        if _PLANT not in self.options:
            return True
        source = Path(triage.kernel_source).read_text() if triage.kernel_source else ""
        return _MARK in source and triage.kernel_repro is not None


def _bug(name: str, mode: str, stage: str, module: str) -> Example:
    suite = f"--e2e-suite=tests/compiler_bugs/{name}.py"
    return Example(name, (suite, f"--e2e-mode={mode}"), stage, module)


_DEBERTA = ("--e2e-suite=huggingface", "--e2e-mode=training", "-k", "DebertaForMaskedLM", _PLANT)
_SMALL = ("--e2e-suite=tests/triage/models/normed.py", "--e2e-mode=training", _PLANT)
EXAMPLES = {
    "bugs": [
        _bug("attn_softmax_axis", "inference", "inductor", "attn"),
        _bug("avgpool_ceil_grad", "training", "inductor", "pool"),
        _bug("buffer_read_after_update_grad", "training", "aot_autograd", "scaler"),
        _bug("stale_buffer_copy", "inference", "inductor", "memory"),
        _bug("func_grad_custom_backward", "inference", "dynamo", "force"),
        _bug("crash_tiled_tail_store", "inference", "inductor", "mixer"),
    ],
    "deberta": [Example("deberta", _DEBERTA, "inductor", "cls.predictions.transform.LayerNorm")],
    "smoke": [Example("smoke", _SMALL, "inductor", "norm")],
}


def run(example: Example, folder: Path, options: list[str], show_log: bool) -> bool:
    results = folder / "results.json"
    command = [sys.executable, "-m", "pytest", *example.options, "--e2e-triage", *options]
    command += [f"--e2e-json={results}", f"--e2e-artifacts={folder}", "-p", "no:cacheprovider"]
    began = time.monotonic()
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    seconds = time.monotonic() - began
    cases = read_run(results).results if results.exists() else ()
    if not cases or (triage := cases[0].triage) is None:
        print(f"{example.name}: nothing was triaged\n{done.stdout[-4000:]}{done.stderr[-2000:]}")
        return False
    is_right = example.is_answered_by(triage)
    print(
        f"{example.name}: {'right' if is_right else 'WRONG'}; triage took {triage.seconds:.0f} s, "
        f"the whole run {seconds:.0f} s, on {cases[0].case.device} at size {cases[0].case.size}"
    )
    for label, value in triage_facts(triage):
        print(f"  {label:<14}" + value.replace("\n", "\n" + " " * 16))
    if show_log or not is_right:
        for log in folder.rglob("triage-log.txt"):
            print(log.read_text(errors="replace"))
    return is_right


def main() -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("examples", choices=EXAMPLES)
    parser.add_argument("--keep", type=Path, help="a folder for the evidence")
    arguments, options = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).absolute()
        outcomes = [
            run(example, root / example.name, options, show_log=arguments.examples == "smoke")
            for example in EXAMPLES[arguments.examples]
        ]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
