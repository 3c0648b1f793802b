"""Calls follow each other as in a training loop."""

import itertools

import pytest
import torch
from torch import nn

from pytest_e2e_accuracy import Workload, api
from pytest_e2e_accuracy.case import DTYPES
from pytest_e2e_accuracy.checker.model.other_inputs import all_fresh_inputs, kept_inputs
from pytest_e2e_accuracy.checker.model.weight_steps import take_steps
from pytest_e2e_accuracy.checker.verdict.accumulation import added
from tests.checker.support import Model, check, corrupting, finding, plain


def batch():
    return torch.randn(6, 24)


def keeping(is_stale, of_call=1):
    """A backend that goes on using what some of its arguments were in one call."""

    def backend(graph, example_inputs):
        kept, calls = {}, itertools.count(1)

        def stale(index, arg):
            old = kept.setdefault(index, arg.detach().clone())
            return arg + (old - arg.detach()) if arg.requires_grad else old

        def run(*args):
            if next(calls) < of_call:
                return graph(*args)
            return graph(*(stale(n, a) if is_stale(a) else a for n, a in enumerate(args)))

        return run

    return backend


def is_weight(arg):
    return isinstance(arg, nn.Parameter)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["training", "inference"])
@pytest.mark.parametrize("of_call", [1, 2])
def test_a_backend_that_keeps_old_weights_fails_in_the_next_call(of_call, mode, dtype):
    model, settings = Model(plain), {"mode": mode, "dtype": dtype}
    sound = check(model, batch(), backend="aot_eager", **settings)
    assert sound.status == "pass"
    assert max(each.resolution for each in sound.findings) < 0.05
    attempt = check(model, batch(), backend=keeping(is_weight, of_call), **settings)
    assert {failure.call for failure in attempt.failures} == {of_call + 1}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_weights_change_alike_in_every_run_and_the_users_own_do_not(dtype):
    model = Model(plain, width=512)
    before, inputs = model.linear.weight.clone(), torch.randn(4, 512)
    sound = check(model, inputs, mode="training", dtype=dtype)
    assert sound.status == "pass"
    assert not any(each.second_look for each in sound.findings)
    stale = keeping(lambda arg: arg.shape == (512, 512))
    assert check(model, inputs, dtype=dtype, backend=stale).status == "fail_accuracy"
    assert torch.equal(model.linear.weight, before)


def test_a_backend_that_keeps_a_fresh_norms_statistics_fails():
    model = Model(lambda m, x: m.norm(x), norm=nn.BatchNorm1d(24))
    sound = check(model, batch())
    assert finding(sound, "norm.running_var").note == "unchanged"
    stale = keeping(lambda arg: arg.shape == (24,) and not is_weight(arg))
    assert check(model, batch(), backend=stale).failing_keys == ["output"]


def test_masks_and_positions_stay_as_they_are():
    kept = [torch.ones(4, 4).tril(), torch.arange(5.0), torch.arange(1, 5)]
    kept.append(torch.full((3, 3), torch.finfo().min).triu(1))
    stepped = [each.clone() for each in kept]
    take_steps(stepped, range(2), torch.float32)
    assert all(map(torch.equal, kept, stepped))


def test_frozen_weights_are_not_changed():
    with torch._inductor.config.patch(freezing=True):
        assert check(Model(plain), batch(), backend=keeping(is_weight)).status == "pass"


def test_weights_stay_where_eager_refuses_others_and_a_note_says_so():
    def function(model, x):
        torch._check_tensor_all(torch.isclose(model.shares.sum(), torch.ones(())))
        return plain(model, x) * model.shares[0]

    attempt = check(Model(function, shares=torch.tensor([0.1, 0.9])), batch())
    assert attempt.status == "pass"
    assert "The weights are the same in every call: eager refuses others." in attempt.notes


def test_a_fault_from_the_third_call_on_is_caught():
    attempt = check(Model(plain), batch(), backend=corrupting(lambda y: y * 1.01, from_call=3))
    assert [(failure.key, failure.call) for failure in attempt.failures] == [("output", 3)]


def test_a_model_that_has_room_for_only_two_calls_gets_two():
    def function(model, x):
        model.slots.pop()
        return plain(model, x)

    model = Model(function)
    model.slots = [1, 2]
    attempt = check(model, batch(), mode="training")
    assert attempt.status == "pass"
    assert "There are only two calls: eager refuses a third." in attempt.notes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("spoil", [lambda w: setattr(w, "grad", None), lambda w: w.grad.mul_(2)])
def test_gradients_must_accumulate(spoil, dtype):
    def backend(graph, example_inputs):
        def run(*args):
            for weight in (arg for arg in args if is_weight(arg) and arg.grad is not None):
                spoil(weight)
            return graph(*args)

        return run

    attempt = check(Model(plain), batch(), mode="training", dtype=dtype, backend=backend)
    assert set(attempt.failing_keys) == {"linear.weight.grad", "linear.bias.grad"}
    assert {failure.call for failure in attempt.failures} == {3}


def test_a_gradient_that_lives_in_the_backends_own_buffer_fails():
    buffer = torch.empty(24)

    class IntoTheBuffer(torch.autograd.Function):
        forward = staticmethod(lambda context, weight: weight.clone())
        backward = staticmethod(lambda context, gradient: buffer.copy_(gradient).detach())

    def backend(graph, example_inputs):
        return lambda *args: graph(*(IntoTheBuffer.apply(a) if a.ndim == 1 else a for a in args))

    attempt = check(Model(plain), batch(), mode="training", backend=backend)
    assert attempt.failing_keys == ["linear.bias.grad"]


def test_the_rounding_of_a_sum_is_no_fault_and_hides_no_large_one():
    earlier, own = (100 * torch.randn(500)).bfloat16(), torch.randn(500).bfloat16()
    assert torch.equal(added(earlier + own, earlier, own.double()), own)
    assert torch.dist(added(earlier + 5 * own, earlier, own.double()), own) > 2 * own.norm()


def test_a_weight_that_only_an_earlier_call_used_keeps_its_gradient():
    def function(model, x):
        model.turn += 1
        return plain(model, x) * (model.extra if model.turn == 2 else 1)

    model = Model(function, extra=nn.Parameter(torch.randn(24)))
    model.turn = 0
    assert check(model, batch(), mode="training").status == "pass"


def test_a_model_that_clears_its_own_gradients_does_not_accumulate():
    def function(model, x):
        model.linear.weight.grad = None
        return plain(model, x)

    attempt = check(Model(function), batch(), mode="training")
    assert attempt.status == "pass"
    assert "Gradients do not accumulate: the model's forward changes them." in attempt.notes


@pytest.mark.parametrize("buffer_count", [1, 2])
def test_an_output_must_outlast_later_calls(buffer_count):
    memory = itertools.cycle([torch.empty(6, 24).numpy() for _ in range(buffer_count)])
    backend = corrupting(lambda y: torch.from_numpy(next(memory)).copy_(y))
    (failure,) = check(Model(plain), batch(), backend=backend).failures
    assert failure.note == "a later call overwrote it, and does not in eager"


def test_an_earlier_input_must_be_left_alone():
    def backend(graph, example_inputs):
        first = {}
        return lambda *args: graph(
            *(a if is_weight(a) else first.setdefault(n, a).copy_(a) for n, a in enumerate(args))
        )

    assert check(Model(plain), batch(), backend=backend).failing_keys == ["input.0"]


def test_an_output_that_later_calls_change_in_eager_too_passes():
    def function(model, x):
        return model.total.add_(plain(model, x)), model.linear.weight[0]

    assert check(Model(function, total=torch.zeros(6, 24)), batch()).status == "pass"


WHOLE_NUMBERS = {
    "labels": torch.tensor([3, 1, 4, 1]),
    "a range": torch.arange(4),
    "one sample": torch.tensor([[3, 1, 4, 1]]),
    "equal samples": torch.tensor([3, 1, 4, 1]).repeat(2, 1),
    "a step": torch.tensor(5),
    "ones": torch.ones(2, 4, dtype=torch.long),
    "zeros": torch.zeros(2, 4, dtype=torch.long),
}


@pytest.mark.parametrize("ids", WHOLE_NUMBERS.values(), ids=WHOLE_NUMBERS)
def test_a_backend_that_keeps_its_first_whole_numbers_fails(ids):
    model = Model(lambda m, x, ids: (plain(m, x), m.table(ids)), table=nn.Embedding(6, 24))
    assert check(model, batch(), ids).status == "pass"
    stale = keeping(lambda arg: arg.dtype == torch.long)
    assert check(model, batch(), ids, backend=stale).failing_keys == ["output.1"]


def test_offsets_stay_in_order_and_nothing_is_risked_where_a_refusal_ends_the_process():
    inputs = torch.tensor([0, 3, 4, 9]), torch.arange(4), torch.zeros(2, 3, dtype=torch.long)
    fresh = all_fresh_inputs(inputs, survives_refusal=False)
    assert fresh[0].tolist() == [0, 2, 4, 9]
    assert kept_inputs(fresh, inputs) == ["input.1", "input.2"]


def test_an_input_that_eager_takes_in_no_other_form_is_named():
    bag = nn.EmbeddingBag(6, 24)
    model = Model(lambda m, ids, starts: m.linear(m.bag(ids[0], starts)), bag=bag)
    attempt = check(model, torch.randint(6, (2, 4)), torch.arange(4))
    assert attempt.status == "pass"
    assert "The same in every call: input.1." in attempt.notes


def test_a_suites_own_inputs_take_turns():
    seen, first, second = [], batch(), batch()

    def backend(graph, example_inputs):
        return lambda *args: seen.extend(a for a in args if not is_weight(a)) or graph(*args)

    workload = Workload(Model(plain), (first,), (second,))
    assert api.check(workload, backend=backend, mode="inference").status == "pass"
    assert torch.equal(torch.stack(seen), torch.stack([first, second, first]))


def test_ids_do_not_move_to_another_column_where_a_refusal_ends_the_process():
    inputs = (torch.randn(1, 4), torch.tensor([[900, 2]]))
    assert kept_inputs(all_fresh_inputs(inputs, survives_refusal=False), inputs) == ["input.1"]
    assert kept_inputs(all_fresh_inputs(inputs, survives_refusal=True), inputs) == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_gradient_must_accumulate_too(dtype):
    def forgetful(graph, example_inputs):
        def run(*args):
            next(arg for arg in args if arg.shape == (1100, 1100)).grad = None
            return graph(*args)

        return run

    model, x = Model(plain, width=1100), torch.randn(4, 1100)
    sound = check(model, x, mode="training", dtype=dtype)
    assert (sound.status, sound.unchecked_keys) == ("pass", [])
    attempt = check(model, x, mode="training", dtype=dtype, backend=forgetful)
    assert [(each.key, each.call) for each in attempt.failures] == [("linear.weight.grad", 3)]
