"""What an XPU, an integrated GPU or a vendor's own device does differently. All against fakes."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from pytest_e2e_accuracy import device_kinds
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.hardware import devices, environment, sizing, toolchain
from pytest_e2e_accuracy.checker.hardware.estimates import estimate
from pytest_e2e_accuracy.checker.reference import rounding
from pytest_e2e_accuracy.device_kinds import DeviceKind, Tool
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.suites.workload import Footprint
from pytest_e2e_accuracy.supervision import GIB, Supervision
from tests.checker.support import Model, check, corrupting, plain

XPU = torch.device("xpu")
TROUBLES = {
    "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY": "OOM",
    "UR_RESULT_ERROR_OUT_OF_RESOURCES": "OOM",
    "UR_RESULT_ERROR_DEVICE_LOST": "inconclusive",
}


def raising(text):
    def fail(*args, **kwargs):
        raise RuntimeError(f"Native API failed. Native API returns: ({text})")

    return fail


@pytest.mark.parametrize(("text", "status"), TROUBLES.items())
def test_the_second_look_does_not_swallow_the_cards_trouble(monkeypatch, text, status):
    monkeypatch.setattr(rounding._RandomRounding, "_noise", raising(text))
    attempt = check(Model(plain), torch.randn(4, 24), backend=corrupting(lambda y: y * 1.001))
    assert attempt.status == status
    assert text in attempt.message


@pytest.mark.parametrize("text", TROUBLES)
def test_trouble_is_not_taken_for_a_lack_of_float64(monkeypatch, text):
    monkeypatch.setattr(torch, "ones", raising(text))
    with pytest.raises(RuntimeError, match=text):
        devices.has_float64(devices.CPU)


def test_xpus_are_counted_once_the_runtime_has_applied_its_selector(monkeypatch):
    counts = [4]
    monkeypatch.setattr(torch.xpu, "init", lambda: counts.append(1))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: counts[-1])
    card = SimpleNamespace(total_memory=GIB)
    monkeypatch.setattr(torch.xpu, "get_device_properties", [card].__getitem__)
    assert devices.card_memories(XPU) == {0: GIB}
    monkeypatch.setattr(torch.xpu, "init", raising("no device"))
    with pytest.raises(InputError, match="the runtime of xpu does not start"):
        devices.card_memories(XPU)


@pytest.mark.thorough
def test_the_fork_server_gets_a_true_count_of_xpus_without_asking_itself():
    script = """if True:
        import os, torch
        from pytest_e2e_accuracy.isolation.child import jobs
        asked = []
        torch.xpu.device_count = lambda: asked.append(1) or 0
        jobs.preload("pytest_e2e_accuracy.suites.huggingface")
        torch.xpu.device_count = lambda: asked.append(1) or 3
        with jobs.asked_elsewhere():
            print(torch.xpu.device_count(), len(asked))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["3", "0"]


def test_a_library_that_asks_about_cards_as_it_is_imported_does_not_start_cuda(tmp_path):
    (tmp_path / "curious.py").write_text(
        "import torch\n"
        "from torch._dynamo.device_interface import CudaInterface\n"
        "from torch.cuda import get_device_properties\n"
        "CAPABILITY = torch.cuda.get_device_capability(0)\n"
        "CARD = CudaInterface.Worker.get_device_properties()"
    )
    script = """if True:
        import os, torch
        from pytest_e2e_accuracy.isolation.child import jobs
        class Card:
            major, minor, uuid = 9, 0, (n for n in "no pickle")
        starts = []
        torch.cuda._lazy_init = lambda: starts.append(1)
        torch.cuda.device_count = lambda: 1
        torch.cuda._get_device_properties = lambda index: Card()
        torch._C._cuda_getDevice = lambda: 0
        jobs.preload("curious")
        from curious import CAPABILITY, CARD, CudaInterface, get_device_properties
        assert (CAPABILITY, CARD.major, starts) == ((9, 0), 9, [])
        assert torch.cuda.current_device in torch._dynamo.trace_rules.get_torch_obj_rule_map()
        if pid := os.fork():
            raise SystemExit(bool(os.waitpid(pid, 0)[1]))
        assert type(get_device_properties(0)) is Card
        assert type(CudaInterface.Worker.get_device_properties(0)) is Card
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_fork_can_use_the_card_once_the_suites_are_loaded():
    script = """if True:
        import os
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        import torch
        from pytest_e2e_accuracy.isolation.child import jobs
        for suite in ("huggingface", "timm_models", "diffusers"):
            jobs.preload(f"pytest_e2e_accuracy.suites.{suite}")
        jobs.preload_for_inductor(on_cpu=False)
        if pid := os.fork():
            raise SystemExit(bool(os.waitpid(pid, 0)[1]))
        assert torch.ones(2, device="cuda").sum().item() == 2
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_apple_gpu_has_the_memory_that_metal_recommends(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 11 * GIB)
    assert devices.card_memories(torch.device("mps:0")) == {0: 11 * GIB}
    assert devices.is_integrated(torch.device("mps:0"))


@pytest.mark.parametrize("is_integrated", [False, True])
def test_an_integrated_gpus_memory_is_counted_once(monkeypatch, is_integrated):
    card = SimpleNamespace(is_integrated_gpu=is_integrated)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda index: card)

    def footprint(case):
        return Footprint(6 * 10**8 if case.size == "full" else 10**7, 10**7)

    case = Case("", "", mode="training", size="auto")
    needs = estimate(case, footprint(replace(case, size="full")), XPU, XPU)
    room_for_either = needs["card"] + needs["host"] - 1
    limits = Supervision(card_memory=room_for_either, host_memory=room_for_either)
    limits.card_is_integrated = devices.is_integrated(XPU)
    chosen = sizing.size_case(case, footprint, XPU, XPU, limits)
    assert chosen.size == ("shallow" if is_integrated else "full")


def test_intels_variables_are_recorded(monkeypatch):
    names = "UR_L0_DEBUG NEOReadDebugKeys OverrideDefaultFP64Settings PYTORCH_ENABLE_XPU_FALLBACK"
    for name in (*names.split(), "UR_TOKEN", "URGENT"):
        monkeypatch.setenv(name, "1")
    recorded = environment.describe(devices.CPU, [])["variables"]
    assert set(names.split()) <= set(recorded)
    assert not {"UR_TOKEN", "URGENT"} & set(recorded)


@pytest.mark.skipif(bool(shutil.which("ocloc")), reason="this machine has Intel's tools")
def test_each_missing_tool_of_an_xpu_is_named_with_its_remedy(monkeypatch, tmp_path):
    lacks = "\n".join(toolchain.lacks(XPU))
    for words in ("sycl.hpp", "intel-sycl-rt", "ze_api.h", "libze-dev", "intel-ocloc"):
        assert words in lacks
    assert "Python.h" not in lacks
    (tmp_path / "level_zero").mkdir()
    (tmp_path / "level_zero/ze_api.h").touch()
    (tmp_path / "ocloc").touch(0o755)
    monkeypatch.setenv("CPATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("ONEAPI_ROOT", str(tmp_path))
    assert [lack for lack in toolchain.lacks(XPU) if "Triton" not in lack] == []


def test_a_vendor_supplies_its_own_tools_and_is_told_of_a_slip(monkeypatch):
    monkeypatch.setitem(device_kinds.KINDS, "meta", DeviceKind())
    device_kinds.register("meta", DeviceKind(tools=(Tool("acmecc", "install it", ("acmecc",)),)))
    assert toolchain.lacks(torch.device("meta")) == ["Inductor needs acmecc on meta: install it"]
    with pytest.raises(ValueError, match="must be a tuple of texts"):
        device_kinds.register("meta", DeviceKind(out_of_memory="full"))
