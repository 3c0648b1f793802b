import importlib.util
from dataclasses import replace

import pytest
import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.attempt import check_case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite
from pytest_e2e_accuracy.suites import timm_models
from pytest_e2e_accuracy.suites.workload import UnknownModelError
from pytest_e2e_accuracy.supervision import Supervision

HAS_TIMM = importlib.util.find_spec("timm") is not None
needs_timm = pytest.mark.skipif(not HAS_TIMM, reason="timm is not installed")


def case(model, **settings):
    tiny = Case("timm_models", model, builder=timm_models.__name__, size="tiny", device="cpu")
    return replace(tiny, **settings)


@pytest.mark.skipif(HAS_TIMM, reason="timm is installed")
def test_without_timm_the_error_says_what_to_install():
    with pytest.raises(InputError, match=r"pytest-e2e-accuracy\[timm\]"):
        timm_models.validate(case("resnet18"))


@needs_timm
def test_timm_knows_every_listed_name():
    import timm

    assert [
        name for name in model_names(resolve_suite("timm_models")) if not timm.is_model(name)
    ] == []


@needs_timm
@pytest.mark.parametrize(
    "name", ["convmixer_768_32", "ese_vovnet19b_dw", "hrnet_w18_small_v2", "tnt_s_patch16_224"]
)
def test_a_model_still_runs_with_fewer_blocks(name):
    workload = timm_models.build(case(name, batch_size=2))
    with torch.no_grad():
        scores = workload.module.eval()(*workload.second_inputs)
    assert scores.shape == (2, timm_models.TINY_CLASSES)
    assert 0.01 < scores.std() < 10


@needs_timm
def test_sizes():
    assert timm_models.footprint(case("resnet50", size="full")).parameters == 25_557_032
    shallow = timm_models.build(case("resnet26", size="shallow", batch_size=1))
    assert shallow.inputs[0].shape == (1, 3, 224, 224)
    stages = timm_models.build(case("resnet34")).module
    assert [len(stage) for stage in (stages.layer1, stages.layer2, stages.layer3)] == [2, 2, 2]


@needs_timm
def test_a_model_is_built_though_it_reads_a_tensor_and_refuses_stochastic_depth(monkeypatch):
    import timm

    expected, create = timm_models.footprint(case("resnet18")), timm.create_model

    def as_older_releases_do(*args, **kwargs):
        torch.linspace(0, 0.1, 2).tolist()
        assert "drop_path_rate" not in kwargs
        return create(*args, **kwargs)

    monkeypatch.setattr(timm, "create_model", as_older_releases_do)
    assert timm_models.footprint(case("resnet18")) == expected


@needs_timm
def test_a_typo_gets_the_nearest_name():
    with pytest.raises(UnknownModelError, match="did you mean 'mobilenetv2_100'"):
        timm_models.build(case("mobilenet_v2_100"))


@needs_timm
def test_batch_norm_and_stochastic_depth_raise_no_alarm():
    training = case("test_efficientnet", backend="aot_eager")
    rates = [getattr(m, "drop_prob", 0) for m in timm_models.build(training).module.modules()]
    assert max(rates) > 0
    attempt = check_case(training, Supervision())
    assert attempt.status is Status.PASS, attempt.message
    assert "bn1.running_var" in {finding.key for finding in attempt.findings}
