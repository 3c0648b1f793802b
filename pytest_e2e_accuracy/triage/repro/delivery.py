"""Puts a script among the evidence, but only once it has failed in a fresh interpreter."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.torch_compat import scripts
from pytest_e2e_accuracy.triage.lab import Lab
from pytest_e2e_accuracy.triage.repro import script, trying
from pytest_e2e_accuracy.triage.symptoms import signature


@dataclass(frozen=True)
class Delivered:
    path: Path
    output: str
    """What it printed as it failed."""


def deliver(lab: Lab, source: Path, bare: str, evidence: Path) -> Delivered | None:
    """`bare` is the script without the user's imports, which it is better off without."""
    for text in dict.fromkeys([bare, source.read_text(encoding="utf-8")]):
        source.write_text(text, encoding="utf-8")
        if (output := _failure(lab, source)) is not None:
            shutil.move(source.with_suffix(".pt"), evidence / source.with_suffix(".pt").name)
            shutil.move(source, evidence / source.name)
            output = output.replace(str(source), source.name)
            return Delivered(evidence / source.name, output)
    return None


def passes_with(lab: Lab, repro: Path, workaround: str) -> bool:
    """Whether the script shows this bug and no other, and can exit 0 at all."""
    path = lab.new_folder() / repro.name
    text = script.with_workaround(repro.read_text(encoding="utf-8"), workaround)
    path.write_text(text, encoding="utf-8")
    path.with_suffix(".pt").symlink_to(repro.with_suffix(".pt").resolve())
    return _run(lab, path)[0] == 0


def _failure(lab: Lab, path: Path) -> str | None:
    for _ in range(lab.runs_for_a_cure):
        code, output = _run(lab, path)
        # Damaged memory kills some runs and not others, so one death is not enough.
        if _shows_failure(lab, code, output) and (code > 0 or _run(lab, path)[0] != 0):
            return output + f"Killed by signal {-code}\n" * (code < 0)
    return None


def _shows_failure(lab: Lab, code: int, output: str) -> bool:
    _, started, rest = output.partition(scripts.STARTED)
    if not started or code == 0:
        return False
    if lab.failure.status in (Status.FAIL_TO_RUN, Status.EAGER_FAIL_TO_RUN):
        wanted = signature(lab.failure.message).partition(": ")
        return any((wanted[2] or wanted[0])[:40] in signature(line) for line in rest.splitlines())
    return code < 0 or f"\n{scripts.WRONG}" in rest


def _run(lab: Lab, path: Path) -> tuple[int, str]:
    ending = lab.job(trying.run_afresh, {"memory": lab.memory, "path": str(path)})
    code, output = (ending.value["code"], ending.value["output"]) if ending.returned else (1, "")
    last = output.strip().rpartition("\n")[2]
    print(f"[{lab.elapsed:4.0f} s] python {path.name}: exit {code} {last[:300]}")
    return code, output
