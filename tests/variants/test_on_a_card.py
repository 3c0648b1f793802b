import pytest
import torch

from pytest_e2e_accuracy import check
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from tests.checker.support import Model, plain
from tests.variants.support import Stack, sequences

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on_card(model, variant, dtype="float32", mode="training", **settings):
    settings |= {"dtype": dtype, "mode": mode, "variant": variant, "device": "cuda"}
    return check(model, sequences(), **settings).attempt


@torch.library.custom_op("e2e_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    """Wrong on the card in every dtype, so that eager, compiled and float64 all agree there."""
    return x * (2.02 if x.is_cuda else 2.0)


doubled.register_fake(torch.empty_like)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "amp_fp16"])
def test_eager_device_compiles_nothing_and_keeps_dropout_live(dtype):
    attempt = on_card(Stack(), "eager_device", dtype)
    assert (attempt.status, attempt.dropout) == ("pass", "live"), attempt.message
    assert (attempt.compilation["graphs"], attempt.reference_device) == (0, "cpu")


def test_eager_device_catches_a_fault_that_all_runs_on_the_card_share():
    model = Model(lambda model, x: doubled(plain(model, x)))
    assert on_card(model, "", mode="inference", backend="aot_eager").status == "pass"
    assert on_card(model, "eager_device", mode="inference").failing_keys == ["output"]


def test_cudagraphs_replays_forward_and_backward_with_live_dropout():
    attempt = on_card(Stack(), "cudagraphs")
    assert (attempt.status, attempt.dropout) == ("pass", "live"), attempt.message
    assert attempt.notes == ("CUDA graphs replayed in the third call: 2.",)


@pytest.mark.parametrize("other", ["dynamic", "ddp"])
def test_cudagraphs_combines_with_live_dropout(other):
    attempt = on_card(Stack(), f"{other}+cudagraphs")
    assert (attempt.status, attempt.dropout) == ("pass", "live"), attempt.message
    assert any(note.startswith("CUDA graphs replayed") for note in attempt.notes)
    assert any(note.startswith("Graphs") for note in attempt.notes)


def test_cudagraphs_does_not_pass_without_a_replay():
    attempt = on_card(Stack(0), "cudagraphs", options=("triton.cudagraphs=False",))
    assert attempt.status == "not_compiled"


def test_cudagraphs_catches_a_replay_that_leaves_the_last_results(monkeypatch):
    replay, replayed = torch.cuda.CUDAGraph.replay, set()

    def only_once(graph):
        if id(graph) not in replayed:
            replayed.add(id(graph))
            replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", only_once)
    attempt = on_card(Stack(0), "cudagraphs", mode="inference")
    assert [(failure.key, failure.call) for failure in attempt.failures] == [("output", 3)]


def test_what_was_tuned_still_counts_when_a_stage_is_repeated(monkeypatch):
    monkeypatch.setattr(Turns, "run", lambda turns, work: (work(), work())[1])
    attempt = on_card(Stack(0, depth=1), "max_autotune", mode="inference")
    assert attempt.status == "pass", attempt.message


def test_the_cards_generator_is_left_as_it_was():
    state = torch.cuda.get_rng_state()
    assert on_card(Stack(), "").status == "pass"
    assert torch.equal(torch.cuda.get_rng_state(), state)
