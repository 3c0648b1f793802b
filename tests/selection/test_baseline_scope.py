"""A recorded failure excuses only the kind of case that it was recorded for."""

import pytest

from pytest_e2e_accuracy.case import DTYPES, MODES
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.baselines.update import update_baseline
from pytest_e2e_accuracy.selection.expectations import Expectations
from pytest_e2e_accuracy.selection.suites import Suite
from tests.selection.samples import SUITE, attempt, case, result

PLAIN = "name,accuracy\nNet,OOM\n"
VALUES = {
    "dtype": DTYPES,
    "mode": MODES,
    "device": ("cpu", "cuda:1", "xpu", "acme"),
    "backend": ("inductor", "eager"),
}


def excused(path, axis, model="Net", suite=SUITE, **settings):
    expectations = Expectations.load(suite, baseline=path)
    cases = {v: case(model, suite=suite.name, **settings | {axis: v}) for v in VALUES[axis]}
    return [v for v, c in cases.items() if expectations.for_case(c, {}).expects(attempt("OOM"))]


@pytest.mark.parametrize(
    ("stem", "axis", "values"),
    [
        ("inductor_amp_zoo_training", "dtype", ["amp_bf16", "amp_fp16"]),
        ("inductor_zoo_bf16_training", "dtype", ["bfloat16"]),
        ("known-FP16", "dtype", ["float16"]),
        ("zoo_amp_bfloat16", "dtype", ["amp_bf16"]),
        ("zoo fp16-amp", "dtype", ["amp_fp16"]),
        ("inductor_zoo_bfloat16_training_cpu_accuracy", "dtype", ["bfloat16"]),
        ("inductor_zoo_float32_inference_cpu_accuracy", "mode", ["inference"]),
        ("zoo_eval", "mode", ["inference"]),
        ("cuda_inductor_zoo_training", "device", ["cuda:1"]),
        ("inductor_zoo_float32_training_xpu_accuracy", "device", ["xpu"]),
        ("known_gpu", "device", ["cuda:1", "xpu"]),
        ("inductor_no_cudagraphs_zoo", "device", list(VALUES["device"])),
        ("sample_constraints", "dtype", list(DTYPES)),
    ],
)
def test_a_files_name(tmp_path, stem, axis, values):
    (path := tmp_path / f"{stem}.csv").write_text(PLAIN)
    assert excused(path, axis) == values


def test_a_suites_own_name_limits_nothing(tmp_path):
    (path := tmp_path / "inductor_cuda_fp16_nets_training.csv").write_text(PLAIN)
    for baseline in (path, tmp_path):
        assert excused(baseline, "dtype", suite=Suite("cuda_fp16_nets", "b")) == list(DTYPES)


@pytest.mark.parametrize("in_folder", [True, False])
@pytest.mark.parametrize(
    ("column", "cells", "axis", "values"),
    [
        ("dtype", ("bf16", "float32"), "dtype", ["bfloat16"]),
        ("Precision", ("torch.float16", "AMP"), "dtype", ["float16"]),
        ("mode", ("Inference", "train"), "mode", ["inference"]),
        ("dev", ("cuda:0", "cpu"), "device", ["cuda:1"]),
        ("device", ("acme", ""), "device", ["acme"]),
        ("backend", ("eager", "inductor"), "backend", ["eager"]),
    ],
)
def test_a_column(tmp_path, in_folder, column, cells, axis, values):
    names = [f"zoo_{mode}.csv" for mode in MODES] if in_folder else ["known.csv"]
    for name in names:
        text = "name,{},accuracy\nNet,{},OOM\nNet,{},pass\nAny,all,OOM\n".format(column, *cells)
        (path := tmp_path / name).write_text(text)
    assert excused(tmp_path if in_folder else path, axis) == values
    assert excused(tmp_path if in_folder else path, axis, "Any") == list(VALUES[axis])


def test_a_file_whose_rows_are_all_for_another_device_is_no_baseline(tmp_path):
    (path := tmp_path / "known.csv").write_text("dev,name,accuracy\ncuda,Net,OOM\n")
    assert Expectations.load(SUITE, baseline=path).notices_for([case()], "cpu", {}) == [
        f"{path}: no baseline for zoo_float32_training"
    ]


def test_in_a_folder_a_dtypes_own_file_comes_first(tmp_path):
    (tmp_path / "cpu_inductor_zoo_training.csv").write_text(PLAIN)
    (tmp_path / "cpu_inductor_amp_zoo_training.csv").write_text("name,accuracy\nOther,OOM\n")
    (tmp_path / "cpu_inductor_zoo_amp_fp16_training.csv").write_text(PLAIN)
    assert excused(tmp_path, "dtype") == [dtype for dtype in DTYPES if dtype != "amp_bf16"]
    assert excused(tmp_path, "dtype", "Other") == ["amp_bf16"]
    (tmp_path / "cpu_inductor_zoo_amp_training.csv").write_text(PLAIN)
    with pytest.raises(InputError, match="are for the same cases"):
        excused(tmp_path, "dtype")


@pytest.mark.parametrize(
    ("stem", "text", "message"),
    [
        ("cuda_vs_xpu", PLAIN, r"more than one device \(cuda, xpu\)"),
        ("bf16_fp16", PLAIN, "more than one dtype"),
        ("training_and_inference", PLAIN, "more than one mode"),
        ("cuda", "dev,name,accuracy\ncpu,Net,OOM", "csv:2: the device is 'cpu', but the file's"),
        ("bf16", "name,float32\nNet,OOM", "csv:2: a failure under float32, but the file's"),
        ("known", "name,dtype,accuracy\nNet,,OOM", "csv:2: the 'dtype' cell is empty"),
        ("known", "name,dtype,accuracy\nNet,flaot16,OOM", "csv:2: .*did you mean 'float16'"),
        ("known", "name,dev,accuracy\nNet,cpu/xpu,OOM", "csv:2: 'cpu/xpu' is not one device"),
        ("known", "name,dtype,float32\nNet,bf16,OOM", "csv:1: .*not both"),
        ("known", "name,dev,device,accuracy\n", "csv:1: both 'dev' and 'device'"),
        ("known", "name,phase,accuracy\nNet,eval,OOM", "'phase' seems to tell the mode"),
        ("known", "name,dev,accuracy\nNet,all,OOM\nNet,cpu,pass", "csv:3: Net is also on line 2"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, stem, text, message):
    (path := tmp_path / f"{stem}.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        Expectations.load(SUITE, baseline=path)


def test_an_update_changes_only_the_rows_of_its_own_kind(tmp_path):
    text = "dev,name,dtype,accuracy\ncuda,Net,fp32,OOM\ncpu,Net,fp32,OOM\ncpu,Net,bf16,OOM\n"
    (path := tmp_path / "known.csv").write_text(text)
    update_baseline(path, [result(case(), "pass"), result(case(dtype="float16"), "crash")])
    updated = text.replace("cpu,Net,fp32,OOM", "cpu,Net,fp32,pass")
    assert path.read_text() == f"{updated}cpu,Net,float16,crash\n"


def test_an_update_keeps_out_of_another_devices_file(tmp_path):
    (path := tmp_path / "cuda_known.csv").write_text(PLAIN)
    with pytest.raises(InputError, match="none of the results"):
        update_baseline(path, [result(case(), "pass")])
    assert path.read_text() == PLAIN


def test_a_new_file_keeps_the_modes_apart(tmp_path):
    path = tmp_path / "new.csv"
    update_baseline(path, [result(case(), "OOM"), result(case(mode="inference"), "pass")])
    assert excused(path, "mode") == ["training"]


def test_a_backends_first_update_hides_nothing_that_it_was_held_to(tmp_path):
    originals = {
        "inductor_zoo_training.csv": "name,accuracy\n# why\nNet,OOM\nFixed,OOM\n",
        "xpu_inductor_zoo_training.csv": "name,accuracy\nOnXpu,OOM\n",
    }
    for name, text in originals.items():
        (tmp_path / name).write_text(text)
    changes = update_baseline(tmp_path, [result(case("Fixed", backend="eager"), "pass")])
    assert changes[0].endswith("starts as a copy of inductor_zoo_training.csv")
    assert excused(tmp_path, "backend") == ["inductor", "eager"]
    assert excused(tmp_path, "backend", "Fixed") == ["inductor"]
    assert excused(tmp_path, "device", "OnXpu", backend="eager") == ["xpu"]
    assert {name: (tmp_path / name).read_text() for name in originals} == originals
