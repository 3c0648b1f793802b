"""Runs with every kind of case that the page shows."""

from pytest_e2e_accuracy.result import Outcome, Status, Triage, Verdict
from tests.reports.page.reader import CATEGORY
from tests.reports.samples import ENVIRONMENT, attempt, failing, flaky, key, result, run

LONG_KEY = "model.encoder.layers.11.self_attention.output.dense.weight.grad"
# Eighteen failures that are equal to three digits, of which the fifteenth is the worst.
NEAR_TIES = [
    key(LONG_KEY if n == 14 else f"layer.{n}.grad", 0.25 - 1e-7 * abs(n - 14), allowed=2.5 * 2**-19)
    for n in range(18)
]
NOISY = [key(f"noisy.{n}.grad", verdict=Verdict.UNCHECKED) for n in range(7)]
INFERENCE = {"mode": "inference"}


def _masked(repro: str) -> Triage:
    return Triage(stage="inductor", module="encoder.norm", cause="a masked sum", repro=repro)


NIGHT = run(
    result("Albert", attempt(key("logits"), *NEAR_TIES), triage=_masked("albert.py")),
    result("Albert", attempt(key("logits"), notes=("Halved to 2 layers",)), case=INFERENCE),
    result("Albert", attempt(status=Status.SKIPPED, message="no ranks"), case={"variant": "ddp"}),
    flaky("Bert"),
    result("Bert", attempt(key("logits"), notes=("Halved to 4 layers",)), case=INFERENCE),
    failing("Deberta", outcome=Outcome.EXPECTED_FAILURE, reason="upstream softmax bug"),
    failing("Electra", triage=_masked("electra.py")),
    result("GPT2", attempt(key("logits"), *NOISY, key("kink.grad", second_look=True))),
    result("GPT2", attempt(key("logits"), NOISY[0]), case=INFERENCE),
    result("Llama", outcome=Outcome.NEWLY_PASSING, reason="was broken"),
    result(
        "Llama",
        attempt(key("logits")),
        attempt(key("logits")),
        case=INFERENCE,
        outcome=Outcome.PASSED,
        repeated=True,
    ),
    result("Opt", attempt(status=Status.SKIPPED), reason="too large"),
    result("T5", attempt(status=Status.CRASH, message="SIGSEGV", output_tail="last words")),
    lost=[f"{CATEGORY}::Whisper", f"{CATEGORY}::XLNet"],
    lost_shards=("shard 2/2 of huggingface",),
    case_environments={f"{CATEGORY}::T5": ENVIRONMENT | {"os": "Ubuntu 24.04"}},
)
