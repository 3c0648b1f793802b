"""Each kernel of real Inductor, on the default device, with faults that can be switched on."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.verdict import blocks, convolutional, sweep
from benchmarks.verdict.as_on_a_card import bias_after_the_convolution
from benchmarks.verdict.inductor_faults import GAINS, Planter
from pytest_e2e_accuracy import Workload, check
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.proof import cancellation, small_terms
from pytest_e2e_accuracy.checker.proof.evaluation import (
    AsWritten,
    WithNoise,
    WithRoundedConstants,
    WithSomeRounding,
)
from pytest_e2e_accuracy.checker.proof.final_graph import Piece, name_of
from pytest_e2e_accuracy.checker.proof.kernel_check import KernelCheck
from pytest_e2e_accuracy.checker.proof.kernel_verdict import KernelCall
from pytest_e2e_accuracy.checker.proof.wide import Wide
from pytest_e2e_accuracy.checker.reference import rounding
from pytest_e2e_accuracy.checker.reference.summation import with_summation_noise
from pytest_e2e_accuracy.checker.verdict.criterion import SWAMPED
from pytest_e2e_accuracy.checker.verdict.judge import Judgement
from pytest_e2e_accuracy.result import NO_PROOF, Finding, Proof, Verdict

DEVICE = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def test_faults_in_lowerings_are_found_in_their_kernels(monkeypatch, tmp_path):
    monkeypatch.setitem(GAINS, "kernel", 1.5)  # Some nodes are only a small term of a result.
    case = Case("", "", "bfloat16", device=DEVICE)
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1))
    workload = Workload(model, (torch.randn(512, 16),))
    plan, planter = sweep.plan_of(case, workload), Planter(DEVICE, {"precision": 1, "kernel": 3})
    with planter.planting(), sweep.one_compilation(case, tmp_path) as compiler:
        sound = sweep.judged(plan, compiler.run_and_prove)
        assert (sound.status, sound.proof.is_whole, sound.dropout) == ("pass", True, "live")
        assert sound.proof.kernels_judged == sound.proof.kernel_calls > 3
        assert sound.proof.kernel_resolution < 0.01
        assert len(planter.sites) == 7
        assert not list(tmp_path.glob("wrong_*"))
        for site in planter.sites:
            with planter.switched_on(site):
                places = compiler.run_and_prove(plan).proof.places
            assert {(p.part, p.direction) for p in places} == {("kernel", site.direction)}, site
            assert site.operator in places[0].operators
            evidence = (tmp_path / "wrong_kernels.txt").read_text()
            assert evidence.startswith(f"# {places[0].kernel}\n")
            assert f"error {places[0].error}, allowed {places[0].allowed}" in evidence
            assert " = given" in evidence


@contextmanager
def swapped_outputs():
    """Of the wrapper, so that every kernel and the graph stay right."""
    generate = PythonWrapperCodegen.generate_return

    def swapped(self, names):
        generate(self, names[::-1] if len(names) == 2 else names)

    with mock.patch.object(PythonWrapperCodegen, "generate_return", swapped):
        yield


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fault_in_the_wiring_stays_red_and_gets_no_samples_that_err_alike(dtype):
    def two_products(x, y):
        return x @ y, y @ x

    alike = mock.MagicMock()
    with swapped_outputs(), mock.patch.multiple(rounding, _OnAGrid=alike, _ShiftingNorms=alike):
        result = check(two_products, tuple(torch.randn(2, 8, 8)), dtype=dtype, mode="inference")
    assert not alike.called
    assert result.attempt.proof.is_whole
    assert sorted(result.failing_keys) == ["output.0", "output.1"]


def test_a_backend_that_gives_inductor_only_some_graphs_is_not_proved():
    def two_products(x):
        product = x @ x
        torch._dynamo.graph_break()
        return torch.bmm(product[None], x[None])

    def but_for(target):
        def backend(graph, example_inputs):
            is_left = any(node.target is target for node in graph.graph.nodes)
            return graph if is_left else torch._inductor.compile(graph, example_inputs)

        result = check(two_products, torch.randn(8, 8), backend=backend, mode="inference")
        return result.status, result.attempt.proof.gap

    assert but_for(torch.bmm) == ("pass", "the backend hands over only some of its graphs")
    assert but_for(torch.sin) == ("pass", "")


def test_a_graph_that_computes_nothing_does_not_hide_a_fault_in_another(tmp_path):
    class Breaking(nn.Module):
        def forward(self, x):
            x = x.tanh()
            torch._dynamo.graph_break()
            return x.contiguous()

    case = Case("", "", "bfloat16", "inference", device=DEVICE)
    planter = Planter(DEVICE, {"graph": 1})
    plan = sweep.plan_of(case, Workload(Breaking(), (torch.randn(32, 16),)))
    with planter.planting(), sweep.one_compilation(case, tmp_path) as compiler:
        sound = compiler.run_and_prove(plan)
        assert (sound.counts["graphs"], sound.proof.is_whole) == (2, True)
        with planter.switched_on(*planter.sites):
            assert [place.part for place in compiler.run_and_prove(plan).proof.places] == ["graph"]


@torch.library.custom_op("kernel_check::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)


def test_a_library_call_with_one_result_is_judged():
    proof = check(lambda x: halved(x @ x), torch.randn(8, 8), mode="inference").attempt.proof
    assert (proof.gap, proof.kernels_judged, proof.kernel_calls) == ("", 2, 2)


def test_a_copy_of_a_librarys_result_is_held_against_that_result():
    def convolved(x, weight):
        return nn.functional.conv2d(halved(x), weight)

    inputs = torch.randn(2, 4, 6, 6), torch.randn(8, 4, 3, 3)
    channels_last = "torch._inductor.config.force_layout_optimization=True"
    real = KernelCheck._judge
    with mock.patch.object(KernelCheck, "_judge", autospec=True, side_effect=real) as judge:
        result = check(convolved, inputs, mode="inference", options=channels_last)
    assert result.attempt.proof.is_whole
    tasks = [call.args[1] for call in judge.call_args_list]
    generated = [task for task in tasks if task.steps[-1].source]
    copies = [task for task in generated if "halved" in map(name_of, task.piece.wanted)]
    assert ["halved" in map(name_of, task.piece.computed) for task in copies] == [False]


def test_a_wrong_term_is_found_under_the_rounding_of_its_result(tmp_path):
    class WithSmallTerms(nn.Module):
        def forward(self, x, y):
            return torch.where(x > 0, x, x * y / 64) + y.sin() / 64

    case = Case("", "", "bfloat16", "inference", device=DEVICE)
    workload = Workload(WithSmallTerms(), tuple(torch.randn(2, 128, 128)))
    plan, planter = sweep.plan_of(case, workload), Planter(DEVICE, {"kernel": 9})
    with planter.planting(), sweep.one_compilation(case, tmp_path) as compiler:
        assert compiler.run_and_prove(plan).proof.is_whole
        small = [site for site in planter.sites if site.operator in ("aten.sin", "aten.mul")]
        assert len(small) == 2
        for site in small:
            with planter.switched_on(site):
                (place,) = compiler.run_and_prove(plan).proof.places
            assert place.error == pytest.approx(GAINS["kernel"] - 1, rel=0.3)
            assert "fail, term error" in (tmp_path / "wrong_kernels.txt").read_text()


def operators_caught(model, *inputs):
    """Of the faults in its lowerings, each with whether it was caught."""
    case = Case("", "", "bfloat16", "inference", device=DEVICE)
    plan, planter = sweep.plan_of(case, Workload(model, inputs)), Planter(DEVICE, {"kernel": 9})
    with planter.planting(), sweep.one_compilation(case) as compiler:
        assert compiler.run_and_prove(plan).proof.is_whole
        for site in planter.sites:
            with planter.switched_on(site):
                yield site.operator, bool(compiler.run_and_prove(plan).proof.places)


def test_a_wrong_term_is_found_in_the_kernel_that_adds_a_convolutions_bias():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(8, 8, 1)

        def forward(self, x):
            return self.conv(x) + x.sin() / 64

    with bias_after_the_convolution():
        caught = dict(operators_caught(Residual(), torch.randn(4, 8, 32, 32)))
    assert caught["aten.sin"]


def test_a_wrong_term_is_found_among_few_elements_where_it_explains_each_rounding():
    class Updates(nn.Module):
        def forward(self, mean, x):
            return mean + x.float().sin().to(x.dtype) / 16

    generator = torch.Generator().manual_seed(0)
    inputs = torch.rand(2, 160, generator=generator) + 1
    assert dict(operators_caught(Updates(), *inputs))["aten.sin"]
    with mock.patch.object(small_terms, "_STANDARD_ERRORS_OF_A_FIT", small_terms._STANDARD_ERRORS):
        assert not dict(operators_caught(Updates(), *inputs))["aten.sin"]


def running_variance(old, x):
    return old * 0.9 + x.float().sin().to(x.dtype) / 8


@pytest.mark.parametrize("gain", [0.97, 1.03])
def test_a_wrong_update_is_found_beside_a_constant_that_may_be_rounded(monkeypatch, gain):
    class Updates(nn.Module):
        forward = staticmethod(running_variance)

    monkeypatch.setitem(GAINS, "kernel", gain)
    inputs = torch.rand(2, 4096, generator=torch.Generator().manual_seed(0)) / 2 + 0.75
    assert dict(operators_caught(Updates(), *inputs))["aten.sin"]


def test_a_kernel_may_round_its_constant():
    findings = KernelCall.findings

    def with_constants_rounded(call):
        wide = WithRoundedConstants(call.draws, call._wide).run(call.task.piece, call.given)
        return findings(replace(call, real={node: wide[node].bfloat16() for node in wide}))

    with (
        mock.patch.object(KernelCall, "findings", with_constants_rounded),
        mock.patch.object(
            small_terms, "_reach_of_rounding", wraps=small_terms._reach_of_rounding
        ) as reach,
    ):
        inputs = tuple(torch.rand(2, 4096) / 2 + 0.75)
        result = check(running_variance, inputs, dtype="bfloat16", mode="inference")
    assert result.attempt.proof.is_whole
    assert reach.called


def test_a_wrong_factor_is_found_on_a_result_that_rounding_may_move_further():
    class Cancels(nn.Module):
        def forward(self, x, y):
            return (x.exp() - y).float().sum(0).asinh().to(x.dtype)

    x, noise = torch.randn(2, 64, 4096, generator=torch.Generator().manual_seed(0))
    inputs = x, x.exp() + noise / 16
    assert dict(operators_caught(Cancels(), *inputs))["aten.asinh"]


def test_a_term_that_rounding_swallows_is_no_fault():
    """Eager rounds the inner sum, and so loses its small term everywhere. A kernel may too."""
    x, y, z = torch.randn(3, 128, 128)
    inputs = x.abs() + 1, y.abs() / 4096, z
    findings, run = KernelCall.findings, WithSomeRounding.run

    def with_eagers_results(call):
        return findings(replace(call, real=AsWritten(call.draws).run(call.task.piece, call.given)))

    with (
        mock.patch.object(KernelCall, "findings", with_eagers_results),
        mock.patch.object(WithSomeRounding, "run", autospec=True, side_effect=run) as second_look,
    ):
        result = check(lambda x, y, z: (x + y) * z, inputs, dtype="bfloat16", mode="inference")
    assert result.attempt.proof.is_whole
    assert second_look.called


def test_a_sum_that_nearly_cancels_is_judged_by_its_terms(tmp_path):
    class Sums(nn.Module):
        def forward(self, x, y):
            return (x + y).sum(0)

    x, y = torch.randn(2, 512, 64)
    workload = Workload(Sums(), (x, y - (x + y).mean(0)))
    case = Case("", "", "float32", "inference", device=DEVICE)
    plan = sweep.plan_of(case, workload)
    with sweep.one_compilation(case, tmp_path) as compiler:
        proof = compiler.run_and_prove(plan).proof
        assert (proof.gap, proof.is_whole) == ("", True)
        assert 1e-7 < proof.kernel_resolution < 1e-3
        with mock.patch.object(cancellation, "_FAULT", 1e-9):
            assert compiler.run_and_prove(plan).proof.gap.endswith(SWAMPED)


def test_a_large_identity_a_mask_that_overflows_and_a_computed_index_are_no_gaps():
    def with_all(x):
        identity = torch.eye(300, device=x.device)
        mask = torch.where(identity > 0, torch.finfo(torch.float32).min, 0).bfloat16()
        half = x[0].float().abs() + 149.5
        return torch.addmm(mask, x, x).exp()[(half + half.flip(0)).long()]

    x = torch.randn(300, 300) / 20
    proof = check(with_all, x, mode="inference", dtype="bfloat16").attempt.proof
    assert (proof.gap, proof.is_whole) == ("", True)


def test_a_kernel_that_only_fills_what_a_draw_overwrites_is_no_gap():
    def with_stochastic_depth(x):
        for _ in range(2):
            x = x + (x @ x) * x.new_empty(len(x), 1).bernoulli_(0.8).div_(0.8)
        return x

    proof = check(with_stochastic_depth, torch.randn(16, 16), mode="training").attempt.proof
    assert (proof.gap, proof.is_whole) == ("", True)


def test_a_kernel_that_alike_layers_share_is_judged_once():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(6))).eval()
    real = KernelCheck._judge
    with mock.patch.object(KernelCheck, "_judge", autospec=True, side_effect=real) as judge:
        proof = check(model, torch.randn(4, 8)).attempt.proof
    assert (judge.call_count, proof.kernels_judged, proof.kernel_calls) == (1, 6, 6)


@pytest.mark.parametrize(
    ("noisy", "proof", "status"),
    [(20, NO_PROOF, "pass"), (21, NO_PROOF, "inconclusive"), (100, Proof(), "pass")],
)
def test_noisy_keys_need_the_proof(noisy, proof, status):
    judgement = Judgement(computed=set(map(str, range(100))), proof=proof)
    for key in sorted(judgement.computed):
        finding = Finding(key, "gradient", Verdict.UNCHECKED, note=SWAMPED)
        judgement.add(finding if int(key) < noisy else replace(finding, verdict=Verdict.PASS))
    assert judgement.status()[0] == status


@pytest.mark.parametrize("count", [500, 4000])
@pytest.mark.parametrize("kind", ["cancelling", "equal", "stretches"])
def test_summation_noise_covers_a_running_sum(kind, count):
    terms = torch.randn(64).repeat(count, 1) if kind == "equal" else torch.randn(count, 64)
    if kind == "stretches":  # Four images, each with gradients of one sign.
        terms = terms.abs() * torch.randn(4, 64).repeat_interleave(count // 4, 0)
    terms -= terms.mean(0) * (kind != "equal")
    exact, generator = terms.double().sum(0), torch.Generator().manual_seed(0)
    sampled = terms.double() * (1 + 1e-8 * torch.randn(count, 64).double())  # By an earlier node.
    (noisy,) = with_summation_noise(torch.ops.aten.sum.default, (sampled,), [64], generator)
    assert 1 < (noisy.sum(0) - exact).norm() / (sum(terms) - exact).norm() < 20


def test_a_gradient_that_cancels_in_float32_passes_under_autocast():
    case = Case("", "affine", "amp_bf16", builder=blocks.__name__, device="cpu")
    with sweep.one_compilation(case) as compiler:
        plan = sweep.plan_of(case)
        compiled = compiler.run_and_prove(plan)
    assert sweep.judged(plan, lambda _: compiled).status == "pass"
    compiled.observations[0]["1.weights.1.grad"].value.add_(1e-2)
    assert [f.key for f in sweep.judged(plan, lambda _: compiled).failures] == ["1.weights.1.grad"]


def test_a_stored_value_that_looks_round_may_not_have_been():
    """The largest sets float8's scale, and a fused kernel finds it before it is rounded."""
    noisy = WithNoise(mock.Mock(), Wide(torch.device("cpu")), seed=0)
    values, mask = torch.tensor([[5, 0.3], [1, 0]], dtype=torch.bfloat16)
    assert 0 < abs(noisy.before_rounding(values).max() / 5 - 1) < 2**-7
    assert noisy.before_rounding(mask).tolist() == [1, 0]


def test_a_widened_result_has_the_unit_of_the_rounding_that_its_kernel_did():
    def casts(x):
        widened = partial(torch.ops.prims.convert_element_type, dtype=torch.float32)
        return widened(x.sum(0).view(2, 2)), widened(x.t()), widened(x.sum(1)).exp()

    graph = make_fx(casts)(torch.ones(3, 4, dtype=torch.float16)).graph
    given, results = graph.find_nodes(op="placeholder"), graph.output_node().all_input_nodes
    piece = Piece(list(graph.nodes), set(given), set(), results)
    assert list(map(piece.rounded_to, results)) == [torch.float16, torch.float32, torch.float32]


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sound_batch_norm_networks_pass(dtype):
    case = Case("", "a", dtype, builder=convolutional.__name__, device=DEVICE)
    with sweep.one_compilation(case) as compiler:
        for seed in range(6):
            attempt = sweep.judged(sweep.plan_of(replace(case, seed=seed)), compiler.run_and_prove)
            assert (attempt.status, attempt.proof.is_whole) == ("pass", True)


@pytest.mark.thorough
@pytest.mark.parametrize(("model", "seed"), [("D", 72007), ("N", 74003)], ids=["mean", "gradient"])
def test_a_key_that_a_norms_long_sum_has_moved_passes(model, seed):
    case = Case("", model, "float32", builder=convolutional.__name__, device=DEVICE, seed=seed)
    with sweep.one_compilation(case) as compiler:
        assert sweep.judged(sweep.plan_of(case), compiler.run_and_prove).status == "pass"
