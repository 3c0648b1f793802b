"""Runs the audit in an experiment, and picks the kernel to report."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.triage.experiment import Trial
from pytest_e2e_accuracy.triage.kernels.blame import BLATANT, Fault
from pytest_e2e_accuracy.triage.lab import Effect, Experiment, Lab
from pytest_e2e_accuracy.triage.model_map import common_ancestor

_MODULES_TO_TRY = 2


@dataclass
class KernelFindings:
    first: Fault | None = None
    suspects: list[str] = field(default_factory=list)
    """The modules to try leaving out, likeliest first."""
    graph_is_wrong: bool = False
    notes: list[str] = field(default_factory=list)


def find_kernel(lab: Lab) -> KernelFindings:
    for _ in range(lab.runs_for_a_cure):
        run = lab.run(Trial(watch="kernels"))
        if faults := _faults(lab, run):
            return _conclude(faults)
        if run.effect is not Effect.CURED:
            break
    interpreted = lab.test(Trial(watch="graphs"))
    if interpreted.effect is Effect.FAILS and interpreted.attempt.status is Status.FAIL_ACCURACY:
        note = "No kernel is at fault: Inductor's final graph is wrong even when it is run eagerly."
        return KernelFindings(graph_is_wrong=True, notes=[note])
    if run.effect is not Effect.FAILS:
        reason = f"with its kernels watched, the case {run.effect.value}"
    elif run.attempt.status is not Status.FAIL_ACCURACY:
        reason = "none was running when the case stopped"
    else:
        judged, calls = (sum(n) for n in zip([0, 0], *run.journal.all("audited"), strict=True))
        reason = f"{judged} of {calls} kernel calls could be judged, and none of those was wrong"
    return KernelFindings(notes=[f"Kernel not found: {reason}."])


def _faults(lab: Lab, run: Experiment) -> list[Fault]:
    faults = [Fault(**entry) for entry in run.journal.all("fault")]
    if run.effect is not Effect.FAILS:
        # The guard bytes that reveal a stray write also make it harmless.
        return [fault for fault in faults if fault.symptom == "overran"]
    if not faults and run.journal.last("launch"):
        again = lab.run(Trial(watch="launches")).journal.last("launch")
        return [Fault(**(again or run.journal.last("launch")))]
    # Rounding can just exceed a limit by chance, which is no match for a blatant error.
    least = min(BLATANT, max((fault.excess for fault in faults), default=0) / 2)
    return [fault for fault in faults if fault.excess >= least]


def _conclude(faults: list[Fault]) -> KernelFindings:
    generated = [fault for fault in faults if fault.kernel or fault.candidates]
    first = (generated or faults)[0]
    findings = KernelFindings(first, notes=[_describe(first)])
    likeliest = list(dict.fromkeys(f.modules[0] for f in generated or faults if f.modules))
    findings.suspects = first.modules[:_MODULES_TO_TRY]
    if len(likeliest) > 1:
        findings.suspects = [likeliest[0], common_ancestor(likeliest)]
        findings.notes.append(f"Kernels go wrong in each of: {', '.join(likeliest)}.")
    return findings


def _describe(fault: Fault) -> str:
    if fault.symptom == "overran":
        return f"The kernel writes past the end of {fault.buffer}."
    if fault.symptom == "stopped":
        return "The run stopped inside the kernel. Its inputs could not be judged."
    wrong = f"{fault.buffer} comes out {fault.excess:.3g} times further off than rounding explains"
    where = f", in the code of {fault.modules[0] or 'the model itself'}" if fault.modules else ""
    if fault.kernel:
        return f"From the kernel's real inputs, {wrong}{where}."
    if fault.candidates:
        return f"Kernel not found: {wrong}{where}, after {' and '.join(fault.candidates)}."
    return f"Kernel not found: {wrong}{where}, from a library's kernel and no generated one."
