import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_e2e_accuracy.case import MODES, Case
from pytest_e2e_accuracy.checker.attempt import Given, check_case
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite
from pytest_e2e_accuracy.suites import diffusers
from pytest_e2e_accuracy.suites.diffusers import catalog
from pytest_e2e_accuracy.suites.workload import UnknownModelError
from pytest_e2e_accuracy.supervision import Supervision

SUITE = resolve_suite("diffusers")
PUBLISHED_PARAMETERS = {
    "cogvideox_2b": 1_693_783_872,
    "ddpm_unet": 113_673_219,
    "dit_xl": 749_826_464,  # The paper's has 675 million: diffusers gives each block an embedder.
    "flux_schnell": 11_891_178_560,
    "hunyuan_video": 12_821_012_544,
    "ltx_video": 1_923_385_472,
    "pixart_sigma": 610_856_096,
    "qwen_image": 20_430_401_088,
    "sana_1600m": pytest.approx(1.6e9, rel=0.005),
    "sana_autoencoder": 312_250_275,
    "sd15_unet": 859_520_964,
    "sd15_vae": 83_653_863,
    "sd3_medium": 2_028_328_000,
    "sdxl_unet": 2_567_463_684,
    "wan_vae": 126_892_531,
    "wan_video": 1_418_996_800,
}


@pytest.fixture
def _library():
    pytest.importorskip("diffusers")


needs_diffusers = pytest.mark.usefixtures("_library")
every_model = pytest.mark.parametrize("name", model_names(SUITE))


def case(model, **settings):
    tiny = Case(SUITE.name, model, builder=SUITE.builder, size="tiny", device="cpu")
    return replace(tiny, **{"backend": "aot_eager", **settings})


def build(model, **settings):
    torch.manual_seed(0)
    return diffusers.build(case(model, **settings))


def output(model, inputs):
    torch.manual_seed(0)
    return model(**inputs).sample


def test_the_list_names_every_row_of_the_table():
    assert model_names(SUITE) == sorted(catalog.rows())


def test_a_missing_library_is_told_with_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    diffusers.warm_up()
    with pytest.raises(InputError, match=r"pip install 'pytest-e2e-accuracy\[diffusers\]'"):
        diffusers.validate(case("dit_xl"))


@needs_diffusers
def test_what_the_suite_lacks_is_refused():
    with pytest.raises(InputError, match="--e2e-attention applies only to transformers"):
        diffusers.validate(case("dit_xl", attention="eager"))
    with pytest.raises(InputError, match="only random weights"):
        diffusers.validate(case("dit_xl", pretrained=True, size="full"))
    with pytest.raises(UnknownModelError, match="did you mean 'flux_schnell'"):
        build("flux_schnel")


@needs_diffusers
@every_model
def test_full_is_the_published_size_and_shallow_has_every_kind_of_layer(name):
    def on_meta(size):
        found = catalog.find(name, size)
        with torch.device("meta"):
            return found.model_class(**found.config)

    full, shallow = on_meta("full"), on_meta("shallow")
    assert full.num_parameters() == PUBLISHED_PARAMETERS[name]
    assert shallow.num_parameters() < full.num_parameters()
    assert {type(layer) for layer in shallow.modules()} == {type(layer) for layer in full.modules()}


@needs_diffusers
@every_model
def test_a_tiny_model_takes_each_of_its_batches(name):
    workload = build(name, batch_size=3)
    model, batches = workload.module.train(), [workload.inputs, workload.second_inputs]
    with torch.no_grad():
        first, second, resized = (output(model, b) for b in (*batches, workload.resized_inputs()))
    assert [len(each) for each in (first, second, resized)] == [3, 3, 4]
    assert all(0.1 < each.std() < 10 for each in (first, second, resized))
    assert (first - second).std() > 0.1
    assert (resized.shape[1:] == first.shape[1:]) == (catalog.find(name, "tiny").fixed == "grid")
    assert {tensor.dtype for tensor in (*model.parameters(), *model.buffers())} == {torch.float32}
    assert all(p.min() < p.max() for p in model.parameters() if p.numel() > 1)


@needs_diffusers
@every_model
def test_no_layer_drowns_in_the_rounding_of_bfloat16(name):
    """Backward gives, for all layers at once, how far noise in each would move the output."""
    workload, shares = build(name), {}

    def watch(path, layer, inputs, result):
        size = result.detach().square().mean().sqrt()
        result.register_hook(lambda grad: shares.setdefault(path, []).append(size * grad.norm()))

    for path, layer in workload.module.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
            layer.register_forward_hook(partial(watch, path))
    result = output(workload.module.eval(), workload.inputs)
    result.backward(torch.randn_like(result) / result.norm().item())
    # The last block of SD3 works out queries for the prompt, and drops what they find.
    used = {path: max(found).item() for path, found in shares.items() if max(found) > 0}
    assert len(used) >= len(shares) - 1 > 10
    assert min(used.values()) > PRECISIONS["bfloat16"].unit, min(used, key=used.get)


@needs_diffusers
@pytest.mark.parametrize("name", ["flux_schnell", "sd15_unet"])
def test_the_estimate_of_activations_is_near_what_autograd_saves(name):
    workload, saved = build(name), {}
    weights = {p.untyped_storage().data_ptr() for p in workload.module.parameters()}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with sdpa_kernel(SDPBackend.MATH), torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        workload.module(**workload.inputs)
    elements = sum(tensor.numel() for address, tensor in saved.items() if address not in weights)
    training, inference = (diffusers.footprint(case(name, mode=mode)) for mode in MODES)
    assert 1 < training.activations / elements < 1.5
    assert 0 < inference.activations < training.activations / 3
    assert training.parameters == workload.module.num_parameters()


def with_attention_too_sharp(graph, example_inputs):
    for node in graph.graph.nodes:
        if node.target is nn.functional.scaled_dot_product_attention:
            node.update_kwarg("scale", 1.2 * 10**-0.5)
    graph.recompile()
    return graph


@needs_diffusers
def test_flux_passes_in_bfloat16_and_fails_with_a_wrong_scale_in_attention():
    flux = case("flux_schnell", dtype="bfloat16", mode="inference", backend="eager")
    sound = check_case(flux, Supervision())
    assert sound.status is Status.PASS, sound.message
    wrong = check_case(flux, Supervision(), Given(backend=with_attention_too_sharp))
    assert wrong.status is Status.FAIL_ACCURACY, wrong.message


@needs_diffusers
def test_an_autoencoder_trains_through_its_random_draw():
    attempt = check_case(case("sd15_vae"), Supervision())
    assert attempt.status is Status.PASS, attempt.message
    assert {"quant_conv.weight.grad", "input.sample.grad"} <= {f.key for f in attempt.findings}
