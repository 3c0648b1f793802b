"""The searches and readers, on cases that whole hunts are too dear for."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion
from pytest_e2e_accuracy.checker.verdict.limits import finding_of, limits_of
from pytest_e2e_accuracy.torch_compat.generated import GeneratedCode
from pytest_e2e_accuracy.triage.bisection import single_cures
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.lab import Effect
from pytest_e2e_accuracy.triage.model_map import common_ancestor
from pytest_e2e_accuracy.triage.portable import excess
from pytest_e2e_accuracy.triage.repro import script
from pytest_e2e_accuracy.triage.repro.listing import held_tensors, make_listing
from pytest_e2e_accuracy.triage.symptoms import label, signature, stopped_rank


@pytest.mark.parametrize("guilty", [0, 1, 500, 998, 999])
def test_bisection_takes_few_trials(guilty):
    tried = set()

    def effect(items):
        tried.add(tuple(items))
        return Effect.CURED if guilty in items else Effect.FAILS

    assert next(single_cures(range(1000), effect)) == guilty
    assert len(tried) <= 2 * math.ceil(math.log2(1000))


def test_bisection_names_nothing_where_no_one_item_cures():
    def effect(items):
        return Effect.CURED if {2, 5} <= set(items) else Effect.FAILS

    assert list(single_cures(range(8), effect)) == []


def test_bisection_looks_past_an_item_that_cannot_be_turned_off():
    def effect(items):
        return Effect.UNKNOWN if 2 in items else Effect.CURED if 3 in items else Effect.FAILS

    assert list(single_cures(range(8), effect)) == [3]


def test_one_error_has_one_signature_under_any_backend():
    wrapped = "BackendCompilerFailed: backend='a' raised:\nKeyError: buf12 in /tmp/x/y.py\n\nHint"
    assert signature(wrapped) == signature("InductorError: KeyError: buf7 in /tmp/z.py")
    assert signature(wrapped) != signature("InductorError: ValueError: buf7 in /tmp/z.py")


def test_an_error_is_the_same_on_any_rank_and_its_label_ends_in_a_whole_word():
    message = "RuntimeError: view size is not compatible with input tensor's size and stride (at"
    assert label(f"{message} least one) (rank 1)") == message.replace(" (at", "...")
    assert signature("KeyError: a (rank 1)") == signature("KeyError: a")
    messages = ("KeyError: a (rank 12)", "rank 1 died of signal 9", "KeyError: rank 3 ")
    assert [stopped_rank(message) for message in messages] == [12, 1, 0]


def test_a_writer_that_was_killed_halfway_costs_the_journal_one_entry(tmp_path):
    journal = Journal(tmp_path)
    journal.add("pass", "first")
    journal.add("pass", "cut off")
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    journal.add("pass", "last")
    assert journal.all("pass") == ["first", "last"]


def test_a_common_ancestor_is_made_of_whole_names():
    assert common_ancestor(["encoder.layer.1.norm", "encoder.layer.10.norm"]) == "encoder.layer"
    assert common_ancestor(["head", "header"]) == ""


def one_element(value):
    return value.index_put((torch.tensor(3), torch.tensor(4)), value[3, 4] + 0.1)


@pytest.mark.parametrize(
    ("change", "tolerance", "is_wrong"),
    [
        (lambda value: value, 1, False),
        (one_element, 1, True),
        (lambda value: value.index_fill(0, torch.tensor(7), math.nan), 1, True),
        (lambda value: value[1:], 1, True),
        (lambda value: torch.where(value > -1e4, value * 1.01, value), 1, True),
        (lambda value: torch.where(value > -1e4, value * 1.01, value), 30, False),
    ],
)
def test_a_script_gives_the_rules_own_verdict(change, tolerance, is_wrong):
    reference = torch.randn(500, 500, dtype=torch.float64, generator=torch.Generator())
    reference[0, :2] = -60000  # A mask's value.
    samples, criterion = [reference.half()], Criterion(2**-11, tolerance)
    value = change(reference.half())
    assert (finding_of(value, reference, samples, criterion).verdict == "fail") == is_wrong
    assert (excess(value, limits_of(reference, samples, criterion)) > 1) == is_wrong


@pytest.mark.parametrize(("changed", "is_wrong"), [(0, False), (1, True)])
def test_a_script_lets_whole_numbers_differ_only_at_near_ties(changed, is_wrong):
    reference, criterion = torch.arange(40), Criterion(2**-11)
    samples = [reference, reference.index_fill(0, torch.tensor(0), 99)]
    value = reference.index_fill(0, torch.tensor(changed), 99)
    assert (finding_of(value, reference, samples, criterion).verdict == "fail") == is_wrong
    assert (excess(value, limits_of(reference, samples, criterion)) > 1) == is_wrong


TRITON = """\
triton_per_fused_sum_0 = async_compile.triton('triton_per_fused_sum_0', '''
@triton.jit
def _helper(a, b):
    return a + b

@triton_heuristics.persistent_reduction(size_hints={'x': 8, 'r0_': 64})
@triton.jit
def triton_per_fused_sum_0(in_out_ptr0, in_ptr0, ws_ptr, xnumel, XBLOCK : tl.constexpr):
    pass
''', device_str='cuda')

def call(args):
    triton_per_fused_sum_0.run(buf1, arg0_1, workspace_0, 8, stream=stream0)
    buf2 = workspace_0[0 : 64].view(8, 8).sum(dim=0)
"""


def test_triton_kernels_and_their_calls_are_read():
    code = GeneratedCode(TRITON)
    (kernel,) = code.kernels.values()
    assert kernel.language == "triton"
    assert [p.name for p in kernel.parameters if p.is_written] == ["in_out_ptr0", "ws_ptr"]
    assert TRITON.startswith(kernel.definition)
    assert kernel.definition.endswith("device_str='cuda')")
    assert code.arguments == {13: ["buf1", "arg0_1", "workspace_0", "8"]}
    assert code.workspaces == {"buf2": "workspace_0"}


@pytest.mark.parametrize("tf32", [False, True])
def test_a_repro_allows_tf32_as_the_case_did(tf32):
    conditions = script.Conditions("inductor", "cuda:0", False, None, tf32, 1.0, {}, False, {})
    lines = script.for_graph("def forward(): pass", [], [], conditions).splitlines()
    assert f"torch.backends.cudnn.allow_tf32 = {tf32}" in lines
    assert ('torch.set_float32_matmul_precision("high")' in lines) == tf32


def test_a_users_file_and_names_cannot_break_out_of_the_script():
    source = '"""Doc."""\nfrom __future__ import annotations\ndef build(): "{x}"\n'
    source += 'if __name__ == "__main__":\n    launch()\n'
    odd = 'it\'s\n{odd}"); launch(); ("'
    conditions = script.Conditions(
        odd,
        "cpu",
        True,
        None,
        False,
        1.0,
        {"torch._inductor.config.cpp.cxx": odd},
        True,
        {"options": {odd: odd}},
    )
    model = {"dtype": "torch.float32", "training": True, "input_gradients": True, "apart": [odd]}
    text = script.with_imports(
        script.for_model(source, Case(odd, odd), model, conditions),
        [],
        [odd],
    )
    code = compile(text, "repro.py", "exec")
    assert "build" in code.co_names
    assert "launch" not in code.co_names
    assert odd in code.co_consts


@pytest.mark.parametrize("freezing", [False, True])
def test_a_listing_stands_alone_with_a_checkpoint_or_with_frozen_weights(freezing):
    layer, x, results = torch.nn.Linear(3, 3), torch.randn(2, 3), []

    def run_listing(graph, inputs):
        listing, held = make_listing(graph, lambda node: []), held_tensors(graph)
        assert len(held) == 2 * freezing
        values = dict(zip(listing.parameters, [*inputs, *held.values()], strict=True))
        span, namespace = (0, len(listing.lines)), {"torch": torch}
        exec(listing.function(*span), namespace)
        results.extend(namespace["forward"](*map(values.get, listing.inputs(*span))).values())
        return graph.forward

    def model(x):
        return layer(x) if freezing else checkpoint(layer, x, use_reentrant=False)

    with torch._inductor.config.patch(freezing=freezing), torch.set_grad_enabled(not freezing):
        torch.compile(model, backend=run_listing)(x)
    torch.testing.assert_close(results, [layer(x)])
