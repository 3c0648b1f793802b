"""What a call promises besides its numbers, and what a pass must not hide."""

from collections import UserString, deque

import numpy
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.nn import functional as F

from pytest_e2e_accuracy.checker.model.traits import Place
from tests.checker.support import Model, check, corrupting, finding, plain


def batch():
    return torch.randn(6, 24)


def changing_results(change):
    """`change` gets the graph's inputs and results."""
    return lambda graph, inputs: lambda *args: change(args, list(graph(*args)))


def the_batch(args):
    return next(arg for arg in args if arg.shape == (6, 24))


@pytest.mark.parametrize(
    ("function", "change", "note"),
    [
        (lambda m, x: x * 1, lambda args, out: [the_batch(args)], "shares memory with input.0"),
        (lambda m, x: x[1:], lambda args, out: [out[0].clone()], "does not share memory with inp"),
        (lambda m, x: (x.sin(), x.sin()), lambda args, out: out[:1] * 2, "with output.1"),
        (lambda m, x: m.table + 0, lambda args, out: [args[0]], "shares memory with table"),
    ],
)
@pytest.mark.parametrize("mode", ["training", "inference"])
def test_outputs_share_the_memory_that_they_share_in_eager(function, change, note, mode):
    model = Model(function, table=torch.randn(3))
    assert check(model, batch(), mode=mode, backend="aot_eager").status == "pass"
    attempt = check(model, batch(), mode=mode, backend=changing_results(change))
    assert note in attempt.failures[0].note


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[1:]])
def test_an_idle_dropout_may_copy(view):
    model = Model(lambda m, x: (m.linear(x), view(m.drop(x))), drop=nn.Dropout())
    assert check(model, batch(), backend="aot_eager").status == "pass"


def test_slices_of_one_tensor_that_do_not_meet_stay_independent():
    model = Model(lambda m, x, y: m.linear(x.relu_()) + m.linear(y.relu_()))
    assert check(model, *batch().chunk(2), mode="training", backend="aot_eager").status == "pass"


def test_attributes_that_hold_no_tensor_are_passed_over():
    model, one, other = Model(plain), Slotted(set()), Slotted(set())
    one.value.add(other)
    other.value.add(one)
    model.extras = [one, numpy.array("abc"), UserString("abc")]
    assert check(model, batch()).status == "pass"


def test_interleaved_parts_of_one_tensor_may_be_laid_out_apart():
    model = Model(lambda m, x: m.linear(x).chunk(2, -1))
    attempt = check(model, batch(), backend=changing_results(lambda _, o: [t.clone() for t in o]))
    assert attempt.status == "pass"
    assert "Strides differ from eager's: output.0, output.1." in attempt.notes


def test_overlap_is_exact_across_dtypes():
    whole = torch.zeros(4, 4)
    halves = Place.of(whole.view(torch.int16)[:, 3])
    assert [Place.of(whole[:, n]).overlaps(halves) for n in range(4)] == [0, 1, 0, 0]


def test_an_output_that_eager_detaches_has_no_history():
    model = Model(lambda m, x: (plain(m, x), x.cos().detach()))
    backend = changing_results(lambda args, out: [out[0], out[1] + 0 * out[0]])
    attempt = check(model, batch(), mode="training", backend=backend)
    assert finding(attempt, "output.1").note == "requires_grad is True, and False in eager"


def test_inputs_that_overlap_still_do_in_training():
    def doubling(model, whole, part):
        whole.mul_(2)
        return model.linear(part)

    def apart(graph, inputs):
        return lambda *args: graph(*(a.clone() if a.shape == (2, 24) else a for a in args))

    x = batch()
    assert check(Model(doubling), x, x[4:], mode="training", backend="aot_eager").status == "pass"
    assert "output" in check(Model(doubling), x, x[4:], mode="training", backend=apart).failing_keys


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    ("hold", "key"),
    [(lambda y: deque([y]), "output.0.0"), (Slotted, "output.0.value")],
)
def test_a_tensor_anywhere_in_the_result_is_a_key(hold, key):
    model = Model(lambda m, x: (hold(m.linear(x)), 1))
    assert check(model, batch(), backend=corrupting(torch.neg)).failing_keys == [key]


@pytest.mark.parametrize("hold", [lambda y: {y}, lambda y: iter([y]), lambda y: lambda: y])
def test_what_cannot_be_opened_is_named(hold):
    attempt = check(Model(lambda m, x: {"y": plain(m, x), "rest": hold(x + 1)}), batch())
    assert attempt.notes[0].startswith("Any tensors in rest (")


def twice_dropped(model, x):
    return F.dropout(model.linear(F.dropout(x, 0.25)), 0.25)


def without_dropout(index, backend):
    def compile_graph(graph, inputs):
        node = graph.graph.find_nodes(op="call_function", target=F.dropout)[index]
        node.replace_all_uses_with(node.args[0])
        graph.graph.erase_node(node)
        graph.recompile()
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return compile_graph


@pytest.mark.parametrize(("index", "backend"), [(0, "eager"), (1, "aot_eager"), (1, "inductor")])
def test_one_of_two_dropouts_left_out_is_caught(index, backend):
    backend = without_dropout(index, backend)
    attempt = check(Model(twice_dropped), batch(), mode="training", backend=backend)
    assert (attempt.status, attempt.dropout) == ("fail_accuracy", "live")


def seeded_before(targets):
    def compile_graph(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=F.dropout)[targets]:
            with graph.graph.inserting_before(node):
                graph.graph.call_function(reseed)
        graph.recompile()
        return graph

    return compile_graph


def reseed():
    torch.manual_seed(7)


@pytest.mark.parametrize("sites", [slice(1), slice(2)], ids=["in each call", "at each site"])
def test_masks_that_come_again_are_caught(sites):
    attempt = check(Model(twice_dropped), batch(), mode="training", backend=seeded_before(sites))
    assert attempt.failing_keys == ["random draws"]


def test_a_model_may_seed_itself_and_small_masks_may_meet_by_chance():
    seeding = Model(lambda m, x: (reseed(), twice_dropped(m, x))[1])
    assert check(seeding, batch(), mode="training").status == "pass"
    narrow = Model(lambda m, x: sum(F.dropout(m.linear(x)[0, n : n + 1]) for n in range(5)))
    assert check(narrow, batch(), mode="training").status == "pass"


def mostly_uncompiled(model, x):
    return torch.compiler.disable(model.linear)(x).tanh()


def test_a_model_that_mostly_ran_eagerly_is_not_compiled():
    attempt = check(Model(mostly_uncompiled), batch())
    assert (attempt.status, attempt.compilation["compiled_percent"]) == ("not_compiled", 2)
    assert "torch.compiler.disable" in attempt.message
    assert check(Model(mostly_uncompiled), batch(), min_compiled=0.01).status == "pass"
    assert check(Model(plain), batch()).compilation["compiled_percent"] == 100
    wrong = check(Model(mostly_uncompiled), batch(), backend=corrupting(torch.neg))
    assert wrong.status == "fail_accuracy"


def test_attention_that_ran_eagerly_counts():
    attend = torch.compiler.disable(lambda x: F.scaled_dot_product_attention(x, x, x))
    attempt = check(Model(lambda m, x: attend(m.linear(x))), torch.randn(1, 2, 228, 24))
    assert attempt.compilation["compiled_percent"] == 5


def test_a_swallowed_error_of_the_backend_is_told_even_in_a_pass():
    def refusing_cosines(graph, inputs):
        if graph.graph.find_nodes(op="call_method", target="cos"):
            raise UnsupportedOperatorException(torch.ops.aten.cos.default)
        return graph

    def broken_in_two(model, x):
        x = model.linear(x)
        torch._dynamo.graph_break()
        return x.cos()

    attempt = check(Model(broken_in_two), batch(), backend=refusing_cosines)
    assert attempt.status == "pass"
    assert attempt.notes[0].startswith("Dynamo fell back to eager. Backend compiler exception")
    assert "`refusing_cosines`" in attempt.notes[0]


def test_a_recompile_limit_is_told():
    def counting(model, x):
        model.name = getattr(model, "name", "") + "x"
        return model.linear(x) * len(model.name)

    attempt = check(Model(counting), batch(), options="torch._dynamo.config.recompile_limit=1")
    assert attempt.status == "not_compiled"
    assert "recompile limit" in attempt.notes[0]


def test_counters_that_pass_do_not_make_up_for_an_unchecked_output():
    def doubling_errors(model, x):
        model.first.add_(1)
        model.second.add_(1)
        x = model.linear(x)
        for _ in range(60):
            x = (4 * x).sin()
        return x

    model = Model(doubling_errors, first=torch.tensor(0), second=torch.tensor(0))
    attempt = check(model, batch())
    assert attempt.status == "inconclusive"
    assert attempt.message.startswith("output could not be checked")


def test_gradients_that_are_missing_or_zero_are_named():
    up = nn.Linear(24, 24, bias=False)
    nn.init.zeros_(up.weight)
    model = Model(lambda m, x: m.up(m.linear(x)), up=up, idle=nn.Parameter(torch.ones(2)))
    assert check(model, batch(), mode="training").notes == (
        "No gradient reached idle.",
        "The gradient is all zero, and so shows little, for linear.weight, linear.bias.",
    )


def test_a_backend_that_gives_eagers_bits_is_pointed_out():
    idle = check(Model(plain), batch(), backend=lambda graph, inputs: graph)
    assert idle.notes == (
        "Every key has exactly eager's error: the backend may have compiled nothing.",
    )
    assert not check(Model(plain), batch(), backend=corrupting(lambda y: y * (1 + 2e-7))).notes


@pytest.mark.parametrize(("is_training", "frozen"), [(True, True), (False, False)])
def test_a_part_in_eval_stays_so_unless_the_whole_model_changes_mode(is_training, frozen):
    model = Model(lambda m, x: m.norm(m.linear(x)), norm=nn.BatchNorm1d(24)).train(is_training)
    model.norm.eval()
    attempt = check(model, batch(), mode="training")
    assert (finding(attempt, "norm.running_mean").note == "unchanged") == frozen


def test_a_model_that_a_dispatch_mode_changes_runs_under_none():
    @torch.compiler.disable
    def factor():
        return 2.0 if torch._C._len_torch_dispatch_stack() else 1.0

    def as_under_a_mode(y):
        return 2 * y

    model = Model(lambda m, x: factor() * m.linear(x))
    sound = check(model, batch())
    assert sound.status == "pass"
    assert sound.notes[0].startswith("Any dispatch mode changes")
    assert check(model, batch(), backend=corrupting(as_under_a_mode)).status == "fail_accuracy"
