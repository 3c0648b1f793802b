"""Results to report on."""

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.result import (
    Attempt,
    Finding,
    Outcome,
    Place,
    Proof,
    Result,
    RunResults,
    Status,
    Verdict,
)

HOSTILE = "</script><img src=x onerror=alert(1)> | `a` @b #1 [c](d) &amp;\x1b[2J\x00\n::error::e"
ENVIRONMENT = {
    "torch": {"version": "2.13.0", "commit": "aaa111"},
    "triton": {"version": "3.6.0", "commit": "bbb222"},
    "transformers": {"version": "5.27.0", "commit": None},
    "os": "Ubuntu 22.04",
    "packages": {"numpy": "2.3.0"},
}
KERNEL = Place(
    "kernel", "backward", "blocks.2.norm", ("sum", "mul"), "triton_red_fused_sum_3", 3e-2, 4e-3
)
GRAPH = Place("graph", "forward", "attention", ("softmax",), error=5e-3, allowed=1e-9)
WHOLE = Proof(1e-9, 1.6e-2, kernel_calls=100, kernels_judged=92)
NO_GRAPHS = Proof(gap="aot_eager hands over no graphs")


def key(name, error=1e-4, **fields):
    """A finding that fails where its error is above 4e-3."""
    defaults = {
        "kind": "gradient" if name.endswith(".grad") else "output",
        "verdict": Verdict.FAIL if error is None or error > 4e-3 else Verdict.PASS,
        "eager_error": 1e-3,
        "allowed": 4e-3,
        "resolution": 4e-3,
    }
    return Finding(name, error=error, **(defaults | fields))


def attempt(*findings, **fields):
    failed = any(finding.verdict is Verdict.FAIL for finding in findings)
    defaults = {"status": Status.FAIL_ACCURACY if failed else Status.PASS, "size": "tiny"}
    return Attempt(findings=findings, **(defaults | fields))


def placed(*places, keys=()):
    """A failed attempt with these places, these failing keys, and one key that passes."""
    findings = (key("loss"), *(key(name, 0.4) for name in keys))
    return attempt(*findings, status=Status.FAIL_ACCURACY, proof=Proof(places=places))


def result(model, *attempts, case=None, **fields):
    settings = {"suite": "huggingface", "dtype": "float16", "device": "cuda", "size": "tiny"}
    attempts = attempts or (attempt(key("logits")),)
    if attempts[-1].status is Status.PASS:
        outcome = Outcome.FLAKY if len(attempts) > 1 else Outcome.PASSED
    else:
        outcome = Outcome.SKIPPED if attempts[-1].status is Status.SKIPPED else Outcome.FAILED
    return Result(
        Case(model=model, **(settings | (case or {}))), attempts, **({"outcome": outcome} | fields)
    )


def failing(model, *keys, **fields):
    """The first key is the worst."""
    findings = [key(name, 0.4 / rank) for rank, name in enumerate(keys or ["logits"], 1)]
    return result(model, attempt(*findings), **fields)


def flaky(model, name="dense.bias.grad", **fields):
    return result(model, attempt(key(name, 0.04)), attempt(key(name)), **fields)


def run(*results, lost=(), **fields):
    selected = (*(r.case.id for r in results), *lost)
    return RunResults(results, **({"environment": ENVIRONMENT, "selected": selected} | fields))
