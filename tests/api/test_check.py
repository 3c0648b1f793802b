"""`check` as a script or a notebook calls it."""

import functools
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest
import torch
from torch import nn

import pytest_e2e_accuracy
from pytest_e2e_accuracy import Workload, assert_accurate
from pytest_e2e_accuracy.errors import InputError
from tests.checker.support import Model, corrupting, plain

check = functools.partial(pytest_e2e_accuracy.check, device="cpu")
WRONG = corrupting(lambda out: out * 1.5)


def keys(result):
    return {finding.key for finding in result.findings}


def recording(calls):
    def backend(graph, example_inputs, **arguments):
        calls.append((example_inputs, arguments))
        return graph

    return backend


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(24, 8), nn.Linear(8, 24)

    def decode(self, z):
        return self.decoder(z).tanh()


def test_the_public_names_come_without_torch():
    code = "from pytest_e2e_accuracy import *; import sys; print(*dir(), 'torch' in sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in names if not name.startswith("__")] == [
        *("Suite", "Workload", "assert_accurate", "check", "hand_over", "sys", "False")
    ]


def test_a_result_is_data_text_and_a_picture():
    model = Model(lambda m, x: {"<b>&": m.linear(x)}).eval()
    good, bad = (check(model, torch.randn(4, 24), backend=b) for b in ("eager", WRONG))
    assert (good.status, good.failing_keys, bool(good)) == ("pass", [], True)
    assert (bad.status, bad.failing_keys, bool(bad)) == ("fail_accuracy", ["<b>&"], False)
    assert bad.findings[0].error == pytest.approx(0.5)
    assert str(bad).startswith("Model float32 inference on cpu: fail_accuracy")
    assert "<b>&  5.0e-01" in str(bad)
    page = ET.fromstring(bad._repr_html_())
    assert page.find("pre").text == str(bad)
    (key,) = page.iterfind("svg/g")
    assert key.find("title").text == "<b>&: fail"
    eager, compiled = (float(circle.get("cy")) for circle in key.iterfind("circle"))
    assert compiled < float(key.find("line").get("y1")) < eager


def test_assert_accurate_lets_only_a_pass_through():
    model, x = Model(plain), torch.randn(4, 24)
    assert assert_accurate(model, x, backend="eager").status == "pass"
    with pytest.raises(AssertionError) as raised:
        assert_accurate(model, x, backend=WRONG)
    assert str(raised.value) == str(pytest_e2e_accuracy.check(model, x, backend=WRONG))
    with pytest.raises(AssertionError, match="skipped, freezing applies only to inference"):
        assert_accurate(model, x, variant="freezing")


def test_the_dtype_and_the_mode_are_the_models_own_unless_given():
    model, x = Model(plain).bfloat16().eval(), torch.randn(4, 24)
    own = check(model, x, backend="eager").case
    other = check(model, x, backend="eager", dtype=torch.float16, mode="Training").case
    assert (own.dtype, own.mode) == ("bfloat16", "inference")
    assert (other.dtype, other.mode) == ("float16", "training")


def test_a_bound_method_is_checked_with_its_modules_weights():
    vae = Vae()
    result = check(vae.decode, torch.randn(4, 8), backend="aot_eager", dtype="bfloat16")
    assert (result.status, result.case.model) == ("pass", "Vae.decode")
    assert keys(result) == {"output", "input.0.grad", "decoder.weight.grad", "decoder.bias.grad"}
    assert vae.decoder.weight.grad is None
    assert not check(vae.decode, torch.randn(4, 8), backend=WRONG)


HEAD = nn.Linear(24, 3)


def uses_a_global(x):
    return HEAD(x).sin()


def test_a_function_is_checked_with_the_modules_and_tensors_that_it_uses():
    scale, layers = torch.rand(24, requires_grad=True), {"first": nn.Linear(24, 24)}

    def function(x, shift):
        return uses_a_global(layers["first"](x) * scale + shift)

    bound = functools.partial(function, shift=torch.ones(24))
    result = check(bound, torch.randn(4, 24), backend="aot_eager", dtype="float16")
    assert result.status == "pass", result
    assert {"scale.grad", "HEAD.weight.grad", "layers_first.bias.grad"} < keys(result)
    assert (scale.grad, HEAD.weight.grad, HEAD.weight.dtype) == (None, None, torch.float32)
    assert "output" in check(bound, torch.randn(4, 24), backend=WRONG).failing_keys


@pytest.mark.parametrize("function", [torch.sin, nn.functional.gelu, lambda x: x.softmax(-1)])
def test_a_function_without_weights(function):
    result = check(function, torch.randn(4, 24, dtype=torch.bfloat16), backend="aot_eager")
    assert (result.status, result.case.dtype) == ("pass", "bfloat16"), result
    assert keys(result) == {"output", "input.0.grad"}


def in_place(model, **arguments):
    model.compile(**arguments)
    return model


def own_forward(model, **arguments):
    model.forward = torch.compile(model.forward, **arguments)
    return model


def by_decorator(model, **arguments):
    forward = torch.compile(lambda self, x: plain(self, x), **arguments)
    model.__class__ = type("Decorated", (Model,), {"forward": forward})
    return model


def as_method(model, **arguments):
    return torch.compile(model.forward, **arguments)


def by_dynamo(model, backend):
    return torch._dynamo.optimize(backend)(model)


@pytest.mark.parametrize(
    "compiled", [torch.compile, in_place, own_forward, by_decorator, as_method, by_dynamo]
)
def test_what_is_already_compiled_keeps_its_backend_and_is_not_held_against_itself(compiled):
    x = torch.randn(4, 24)
    result = check(compiled(Model(plain).eval(), backend=WRONG), x, dtype="bfloat16")
    assert result.failing_keys == ["output"], result
    result = check(compiled(Model(plain), backend=WRONG), x, backend="eager", dtype="bfloat16")
    assert result.status == "pass", result
    assert "linear.weight.grad" in keys(result)


def test_a_compiled_part_runs_eagerly_in_the_runs_that_it_is_held_against():
    calls = []
    inner = torch.compile(nn.Linear(24, 24), backend=recording(calls))
    helper = torch.compile(lambda x: inner(x).cos(), backend=recording(calls))
    assert check(lambda x: helper(x) + 1, torch.randn(4, 24), backend="eager", dtype="float16")
    assert not calls


@pytest.mark.parametrize("compiled", [torch.compile, in_place, own_forward])
def test_a_compiled_submodule_is_checked_with_the_whole(compiled):
    model = nn.Sequential(compiled(Model(plain), backend=WRONG), nn.Tanh())
    result = check(model, torch.randn(4, 24), backend="aot_eager", dtype="bfloat16")
    assert result.status == "pass", result
    assert any(key.endswith("linear.weight.grad") for key in keys(result))
    assert "already compiled are compiled anew, by aot_eager." in result.attempt.notes[-1]


def test_a_mode_replaces_the_one_that_the_model_was_compiled_with():
    calls, x = [], torch.randn(4, 24)
    model = torch.compile(Model(plain), backend=recording(calls), options={"fast": True})
    assert check(model, x, compile={"mode": "default"}, variant=None)
    assert [given for _, given in calls] == [{}]


def test_a_setting_for_suites_says_that_it_did_nothing():
    result = check(Model(plain), torch.randn(4, 24), backend="eager", batch_size=8)
    assert result.attempt.notes == ("batch_size is for a suite's models, and changed nothing.",)


def test_torchs_own_control_flow_still_runs():
    def branching(m, x):
        return torch.cond(x.sum() > 0, m.linear, lambda x: m.linear(-x), (x,))

    result = check(Model(branching), torch.randn(4, 24), backend="aot_eager")
    assert result.status == "pass", result


def test_the_arguments_of_compile_reach_torch_and_the_backend():
    calls, x = [], torch.randn(4, 24)
    arguments = {"dynamic": True, "options": {"precision": "f16"}}
    assert check(Model(plain), x, backend=recording(calls), compile=arguments)
    assert check(torch.compile(Model(plain), backend=recording(calls), **arguments), x)
    assert check(Model(plain), x, backend=recording(calls), compile={"mode": "fast"})
    is_dynamic = [any(isinstance(v, torch.SymInt) for v in inputs) for inputs, _ in calls]
    assert is_dynamic == [True, True, False]
    options = {"options": {"precision": "f16"}}
    assert [given for _, given in calls] == [options, options, {"mode": "fast"}]


def test_fullgraph_makes_a_graph_break_a_failure_of_the_compiled_run():
    model = Model(lambda m, x: (torch._dynamo.graph_break(), m.linear(x))[1])
    assert check(model, torch.randn(4, 24), backend="eager")
    result = check(model, torch.randn(4, 24), backend="eager", compile={"fullgraph": True})
    assert result.status == "fail_to_run"


def test_inductors_mode_and_options_are_in_force_while_it_compiles(monkeypatch):
    from torch._inductor import compile_fx, config

    seen = []

    def note(graph, *args, **kwargs):
        seen.append((config.max_autotune, config.epilogue_fusion, config.cpp.simdlen))
        return graph

    monkeypatch.setattr(compile_fx, "compile_fx", note)
    arguments = {"mode": "max-autotune-no-cudagraphs", "options": {"epilogue-fusion": False}}
    assert check(Model(plain), torch.randn(4, 24), compile=arguments, options="cpp.simdlen=1")
    assert seen == [(True, False, 1)]
    assert not config.max_autotune


def test_options_set_dynamo_and_functorch_by_full_name_and_the_rest_go_to_the_backend():
    seen = []

    def backend(graph, example_inputs, options):
        budget = torch._functorch.config.activation_memory_budget
        seen.append((budget, torch._dynamo.config.specialize_float, options))
        return graph

    options = [
        "torch._functorch.config.activation_memory_budget=0",
        "torch._dynamo.config.specialize_float=true",
        "device=GPU",
        'config={"INFERENCE_PRECISION_HINT": "f32"}',
    ]
    assert check(Model(plain), torch.randn(4, 24), backend=backend, options=options)
    assert seen == [(0, True, {"device": "GPU", "config": {"INFERENCE_PRECISION_HINT": "f32"}})]
    assert torch._functorch.config.activation_memory_budget == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "bf16"}, "did you mean 'bfloat16'"),
        ({"mode": "max-autotune"}, "unknown mode 'max-autotune'"),
        ({"device": "cdua"}, "did you mean 'cuda'"),
        ({"backend": "inductr"}, "did you mean 'inductor'"),
        ({"backend": 7}, "a name or a callable"),
        ({"variant": "ddp+fsdp"}, "ddp and fsdp cannot be combined"),
        ({"tolerance": 0}, "above 0"),
        ({"end_to_end_only": "no"}, "True or False"),
        ({"seed": "1"}, "a whole number"),
        ({"ranks": 1}, "2 or more"),
        ({"ranks": "2"}, "a whole number"),
        ({"options": None}, "options must be a string or a list of strings"),
        ({"options": {"torch._dynamo.config.verbose": True}}, "a list of strings"),
        ({"imports": [torch]}, "imports must be a string or a list of strings"),
        ({"reference_device": "cdua"}, "did you mean 'cuda'"),
        ({"fullgraph": True}, "go in compile="),
        ({"size": "tiny"}, "check takes no 'size'"),
        ({"compile": True}, "must be a dict"),
        ({"compile": {"fulgraph": True}}, "did you mean 'fullgraph'"),
        ({"compile": {"backend": "eager"}}, "give it as backend="),
        ({"compile": {"mode": "fastest"}}, "fastest"),
        ({"compile": {"options": {"max_autotun": True}}}, "did you mean 'max_autotune'"),
        ({"backend": WRONG, "options": ["device=GPU"]}, "takes no options"),
        ({"backend": "eager", "compile": {"mode": "max-autotune"}}, "takes no mode"),
        ({"options": ["activation_memory_budget=0"]}, r"mean 'torch\._functorch\.config\.activ"),
        ({"options": ["torch._dynamo.config.verbos=1"]}, r"config\.verbose'"),
        ({"model": Vae}, "must be a module or a function"),
        ({"inputs": None}, "must be a tuple or a dict"),
        ({"model": Workload(Vae(), ())}, "has its own inputs"),
    ],
)
def test_a_bad_argument_is_refused_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        check(**{"model": Model(plain), "inputs": torch.randn(4, 24), **arguments})


def test_the_callers_modes_and_generator_neither_matter_nor_change():
    model, x = Model(plain), torch.randn(4, 24)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        result = check(Workload(model, (x,)), backend="aot_eager")
    assert result.status == "pass"
    assert "linear.weight.grad" in keys(result)
    assert result.findings[0].resolution < 1e-4
    assert torch.equal(torch.get_rng_state(), state)
