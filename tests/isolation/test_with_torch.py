"""The real fork server, probe and Inductor, on one machine that all these tests share."""

import json
import platform
import shutil
import uuid
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.client.machine import Machine
from pytest_e2e_accuracy.isolation.system.limits import Limits, usable_cores
from pytest_e2e_accuracy.result import Status

MODEL = """
import torch
from torch._inductor import async_compile


def build():
    print("compile threads:", async_compile.get_compile_threads())
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()), (torch.randn(4, 8),)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("real")


@pytest.fixture(scope="module")
def machine(folder):
    compiler = folder / "g++"
    compiler.write_text(
        f'#!/bin/sh\necho "$@" >> {folder}/calls\nexec {shutil.which("g++")} "$@"\n'
    )
    compiler.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        patch.setenv("TORCH_LOGS", "graph_code")
        patch.setenv("TORCHINDUCTOR_UPLOAD_TOKEN", "hunter2")
        patch.setenv("MY_PASSWORD", "hunter2")
        machine = Machine.attach(uuid.uuid4().hex, Limits(), owner=True)
        yield machine
        machine.close()


@pytest.fixture(scope="module")
def case(folder):
    (folder / "small.py").write_text(MODEL)
    builder = "pytest_e2e_accuracy.suites.python_file"
    source = str(folder / "small.py")
    return Case("small", "small", mode="inference", source=source, builder=builder, device="cpu")


def test_the_probe_describes_the_machine_and_keeps_secrets(machine, case):
    probe = machine.probe(case)
    assert (probe.device, probe.reference_device, probe.warnings) == ("cpu", "cpu", [])
    environment = probe.environment
    assert probe.versions["torch"].startswith(metadata.version("torch"))
    assert len(environment["torch"]["commit"]) == 40
    assert environment["transformers"]["version"] == metadata.version("transformers")
    assert environment["packages"]["pytest"] == pytest.__version__
    assert environment["kernel"] == platform.release()
    assert "g++" in environment["cxx"]
    assert environment["variables"]["TORCH_LOGS"] == "graph_code"
    assert "hunter2" not in json.dumps(environment)
    assert str(machine.connection.scratch.root) not in json.dumps(environment)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"backend": "inductr"}, "did you mean 'inductor'"),
        ({"device": "cdua"}, "did you mean 'cuda'"),
        ({"device": "cuda:99"}, "is missing"),
        ({"reference_device": "cuda:99"}, "is missing"),
        ({"imports": ("no_such_module",)}, "cannot import 'no_such_module'"),
        ({"options": ("max_autotun=1",)}, "did you mean 'max_autotune'"),
    ],
)
def test_a_bad_setting_is_found_by_the_probe(machine, case, setting, message):
    with pytest.raises(InputError, match=message):
        machine.probe(replace(case, **setting))


@pytest.mark.parametrize(
    ("compiler", "fault", "module"),
    [("no-such-c++", "was not found", "os"), ("false", "cannot build a library", "re")],
)
def test_only_inductor_needs_a_compiler(machine, case, monkeypatch, compiler, fault, module):
    monkeypatch.setenv("CXX", compiler)
    unprobed = replace(case, imports=(module,))  # Reports are kept for each set of settings.
    with pytest.raises(InputError, match=f"C\\+\\+ compiler, and .* {fault}"):
        machine.probe(unprobed)
    assert machine.probe(replace(unprobed, backend="aot_eager")).device == "cpu"


@pytest.mark.thorough
def test_sharing_saves_work_and_changes_no_verdict(machine, case, folder):
    def run(dtype, **options):
        (folder / "calls").write_text("")
        evidence = folder / uuid.uuid4().hex
        attempt = machine.run(
            replace(case, dtype=dtype),
            timeout=600,
            evidence=evidence,
            keep_evidence=True,
            **options,
        )
        assert attempt.status is Status.PASS, attempt
        calls = (folder / "calls").read_text().splitlines()
        log = Path(attempt.artifacts, "log.txt").read_text()
        return attempt.findings, [call for call in calls if " -o " in call], log

    _, first_builds, log = run("amp_bf16")
    assert any("c++-header" in call for call in first_builds)
    assert "TRACED GRAPH" in log
    assert "compile threads: 1" in log

    # A graph cache that ignored the autocast dtype would hand this case the last one's graph.
    after_bf16, builds, _ = run("amp_fp16")
    assert builds
    assert all(".main.cpp" in call for call in builds), "the header or the probe was built again"

    again, no_builds, _ = run("amp_fp16")
    assert not no_builds

    machine.expect(1)
    from_nothing, rerun_builds, log = run("amp_fp16", fresh_cache=True)
    assert len(rerun_builds) >= len(builds)
    assert f"compile threads: {usable_cores()}" in log
    assert after_bf16 == again == from_nothing
