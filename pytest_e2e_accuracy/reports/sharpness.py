"""How sharp a pass was: how much was judged, and the smallest fault that would have shown."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median_high

from pytest_e2e_accuracy.reports.document import Section
from pytest_e2e_accuracy.reports.wording import count, figure
from pytest_e2e_accuracy.result import Attempt, Proof, Result, Status, Verdict

# In a merge with results from before there were checks of graphs and kernels.
_UNRECORDED = Proof(gap="the results do not record other checks")


def of_attempt(attempt: Attempt) -> list[str]:
    """Sentences, for a pass that records a proof."""
    if attempt.status is not Status.PASS or not (proof := attempt.proof):
        return []
    lack = "Not all was proved" if _judged_any(proof) else "Only the end-to-end check was made"
    lines = [_kernel_calls([proof]), _smallest_faults([attempt], "")]
    return list(filter(None, (*lines, proof.gap and f"{lack}: {proof.gap}.")))


def of_run(results: Iterable[Result]) -> list[Section]:
    passes = [result.decisive for result in results if result.status is Status.PASS]
    if not any(attempt.proof for attempt in passes):
        return []
    proofs = [attempt.proof or _UNRECORDED for attempt in passes]
    figures = " ".join(filter(None, (_kernel_calls(proofs), _smallest_faults(passes, " (median)"))))
    title = "Sharpness of the run's " + ("pass" if len(passes) == 1 else f"{len(passes)} passes")
    return [Section(title, list(filter(None, (figures, _gaps(proofs)))))]


def share_judged(proofs: Sequence[Proof]) -> str:
    """Rounded down, so that 100% means all. Empty if no kernel was called."""
    calls = sum(proof.kernel_calls for proof in proofs)
    return f"{100 * sum(proof.kernels_judged for proof in proofs) // calls}%" if calls else ""


def end_to_end(attempt: Attempt) -> float | None:
    """The median key's resolution. An unchecked key would have shown no fault of any size."""
    return _median(
        math.inf if finding.verdict is Verdict.UNCHECKED else finding.resolution
        for finding in attempt.findings
    )


def _kernel_calls(proofs: Sequence[Proof]) -> str:
    calls = count(sum(proof.kernel_calls for proof in proofs), "kernel call")
    return f"{share} of {calls} judged." if (share := share_judged(proofs)) else ""


def _smallest_faults(passes: Sequence[Attempt], remark: str) -> str:
    proofs = [attempt.proof for attempt in passes if attempt.proof]
    medians = {
        "in a graph": _median(proof.graph_resolution for proof in proofs),
        "in a kernel": _median(proof.kernel_resolution for proof in proofs),
        "end to end": _median(map(end_to_end, passes)),
    }
    sizes = ", ".join(
        f"{figure(size) if math.isfinite(size) else 'none'} {where}"
        for where, size in medians.items()
        if size is not None
    )
    return sizes and f"Smallest fault that would have shown{remark}: {sizes}."


def _gaps(proofs: Sequence[Proof]) -> str:
    if not (lacking := [proof for proof in proofs if proof.gap]):
        return ""
    partly = sum(map(_judged_any, lacking))
    kinds = {
        "had only the end-to-end check": len(lacking) - partly,
        "had a gap in the checks of graphs and kernels": partly,
    }
    counts = ", and ".join(f"{number} {kind}" for kind, number in kinds.items() if number)
    reason, times = Counter(proof.gap for proof in lacking).most_common(1)[0]
    lead = ":" if times == len(lacking) else f". Commonest reason ({times}):"
    return f"{counts}{lead} {reason}."


def _judged_any(proof: Proof) -> bool:
    return proof.graph_resolution is not None or proof.kernels_judged > 0


def _median(sizes: Iterable[float | None]) -> float | None:
    known = [math.inf if math.isnan(size) else size for size in sizes if size is not None]
    return median_high(known) if known else None
