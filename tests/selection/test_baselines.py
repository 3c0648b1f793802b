import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.baselines.update import update_baseline
from pytest_e2e_accuracy.selection.expectations import Expectation, Expectations
from pytest_e2e_accuracy.selection.suites import Suite
from tests.selection.samples import SUITE, attempt, case, result
from tests.selection.saved_forms import damaged, seeded, untidy_table

BY_DTYPE = """\
name,float32,bfloat16,float16,amp_bf16,amp_fp16
Net,pass,pass,fail_accuracy,pass,pass  # since March
# The tracker has more.
org/Big-1.5,pass_due_to_skip,eager_1st_run_OOM,pass,pass,eager_2nd_run_fail
"""
WITH_BREAKS = """\
name,accuracy,graph_breaks,calls_captured


Net,fail_to_run,4,397


Sparse,pass,,
"""
ROWS = [
    ["name", "float32", "float16"],
    ["Net", "pass", "fail_accuracy"],
    ["org/Big-1.5", "OOM", "pass_due_to_skip"],
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "inductor_zoo_training.csv"


def expectation(path, model="Net", suite=SUITE, **settings):
    expectations = Expectations.load(suite, baseline=path)
    return expectations.for_case(case(model, suite=suite.name, **settings), {})


def known_failure(path, model="Net", **settings):
    return "".join(expectation(path, model, **settings).rule.statuses)


def test_a_column_for_each_dtype(path):
    path.write_text(BY_DTYPE)
    assert known_failure(path, dtype="float16") == "fail_accuracy"
    assert expectation(path, dtype="float16").reason.endswith("inductor_zoo_training.csv:2")
    assert known_failure(path, dtype="bfloat16") == ""
    assert known_failure(path, "org/Big-1.5") == ""
    assert known_failure(path, "org/Big-1.5", dtype="bfloat16") == "OOM"
    assert known_failure(path, "org/Big-1.5", dtype="amp_fp16") == "eager_fail_to_run"


def test_one_status_with_graph_breaks(path):
    path.write_text(WITH_BREAKS)
    assert known_failure(path) == known_failure(path, dtype="amp_bf16") == "fail_to_run"
    assert expectation(path).settle(case(), [attempt("pass")]).expected_graph_breaks == 4
    assert expectation(path, "Sparse").graph_breaks is None


def test_a_folder_gives_each_case_its_most_specific_file(tmp_path):
    for name, status in {
        "inductor_zoo_training": "OOM",
        "inductor_zoo_inference": "timeout",
        "xpu_inductor_zoo_training": "crash",
        "aot_eager_zoo_training": "fail_to_run",
        "dynamic_inductor_zoo_training": "fail_accuracy",
        "inductor_timm_training": "not_compiled",
        "inductor_farm_training": "not even a status",
    }.items():
        (tmp_path / f"{name}.csv").write_text(f"name,accuracy\nNet,{status}\n")
    assert known_failure(tmp_path) == "OOM"
    assert known_failure(tmp_path, mode="inference") == "timeout"
    assert known_failure(tmp_path, device="xpu:1") == "crash"
    assert known_failure(tmp_path, backend="aot_eager") == "fail_to_run"
    assert known_failure(tmp_path, backend="acme:compile") == "OOM"
    assert known_failure(tmp_path, variant="dynamic") == "fail_accuracy"
    assert known_failure(tmp_path, variant="ddp") == ""
    assert known_failure(tmp_path, suite=Suite("timm_models", "builder")) == "not_compiled"
    [notice] = Expectations.load(Suite("other", "builder"), baseline=tmp_path).notices
    assert "no baseline for this suite" in notice


@seeded
@given(st.sampled_from([[], [["Known failures"]]]), st.sampled_from([[], ROWS]), st.data())
def test_read_and_updated_alike_however_saved(path, title, repeated, data):
    def failures():
        return [
            known_failure(path, model, dtype=dtype)
            for model in ("Net", "org/Big-1.5", "New")
            for dtype in ("float32", "float16")
        ]

    path.write_bytes(data.draw(untidy_table(title + ROWS + repeated)))
    assert failures() == ["", "fail_accuracy", "OOM", "", "", ""]
    update_baseline(path, [result(case(), "crash"), result(case("New", dtype="float16"), "OOM")])
    assert failures() == ["crash", "fail_accuracy", "OOM", "", "", "OOM"]


@seeded
@given(damaged(BY_DTYPE))
def test_a_damaged_file_invents_no_known_failure(path, content):
    path.write_bytes(content)
    try:
        assert known_failure(path, "Unlisted") == ""
    except InputError:
        return


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Net,pass,4\n", "csv:1: a baseline starts with the header"),
        ("", "csv:1: a baseline starts with the header"),
        ("name,float32,flaot16\n", "csv:1: unknown column 'flaot16'; did you mean 'float16'"),
        ("name,float32,Float32\n", "two columns are named"),
        ("name,accuracy,float32\n", "not both"),
        ("name,accuracy,graph_braeks\n", "did you mean 'graph_breaks'"),
        ("name,variant,accuracy\nNet,dpp,OOM\n", "csv:2: unknown variant 'dpp'"),
        ("name,float32\nname,float16\nNet,OOM\n", "csv:3: the header on line 2 differs"),
        ("name,speedup\n", "no column is named"),
        ("name,accuracy\n\nNet,fail_acuracy\n", "csv:3: .*did you mean 'fail_accuracy'"),
        ("name,accuracy\nNet,pass\nnet,OOM\n", "csv:3: net is also on line 2"),
        ("name,accuracy\nNet,pass,OOM\n", "csv:2: 3 cells"),
        ("name,accuracy\nNet OOM\n", "csv:2: expected a name and statuses"),
        ("name,accuracy\n,OOM\n", "csv:2: the model's name is missing"),
        ("name,accuracy,graph_breaks\nNet,pass,few\n", "csv:2: graph_breaks must be"),
    ],
)
def test_mistakes_are_errors(path, text, message):
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        expectation(path)


def test_an_update_keeps_order_comments_and_encoding(path):
    path.write_bytes(BY_DTYPE.replace("\n", "\r\n").encode("utf-16"))
    results = [
        result(case("Added", dtype="bfloat16"), "crash"),
        result(case(dtype="float16"), "pass"),
        result(case("org/Big-1.5", dtype="bfloat16"), "OOM"),
    ]
    assert update_baseline(path, results) == [
        f"{path}: Added bfloat16: (none) -> crash",
        f"{path}: Net float16: fail_accuracy -> pass",
    ]
    updated = BY_DTYPE.replace("fail_accuracy", "pass") + "Added,,crash,,,\n"
    assert path.read_bytes() == updated.replace("\n", "\r\n").encode("utf-16")
    assert update_baseline(path, results) == []


def test_an_update_records_graph_breaks(path):
    path.write_text(WITH_BREAKS)
    update_baseline(path, [result(case(), "pass", compilation={"graph_breaks": 1})])
    assert path.read_text() == WITH_BREAKS.replace("fail_to_run,4", "pass,1")


def test_an_update_says_what_it_leaves_out(path):
    path.write_text(BY_DTYPE)
    flaky = Expectation().settle(case(dtype="float16"), [attempt("crash"), attempt("pass")])
    others = [result(case("A"), "skipped"), result(case(mode="inference"), "OOM")]
    others.append(result(case("Cow", suite="farm"), "OOM"))
    changes = update_baseline(path, [result(case(), "pass"), flaky, *others])
    assert [" not recorded" in line for line in changes] == [True] * 4
    assert path.read_text() == BY_DTYPE


def test_an_update_refuses_to_choose_between_results(path):
    path.write_text(WITH_BREAKS)
    with pytest.raises(InputError, match="one cell cannot hold both pass"):
        update_baseline(path, [result(case(), "pass"), result(case(dtype="float16"), "OOM")])
    assert path.read_text() == WITH_BREAKS


def test_an_update_starts_a_folder_that_then_expects_the_results(tmp_path):
    folder = tmp_path / "baselines"
    results = [
        result(case(), "crash"),
        result(case(mode="inference"), "OOM"),
        result(case(variant="ddp"), "timeout"),
        result(case("a;b #c", backend="aot_eager"), "not_compiled"),
    ]
    update_baseline(folder, results)
    assert sorted(file.stem for file in folder.iterdir()) == [
        "aot_eager_zoo_training",
        "ddp_inductor_zoo_training",
        "inductor_zoo_inference",
        "inductor_zoo_training",
    ]
    expectations = Expectations.load(SUITE, baseline=folder)
    assert all(expectations.for_case(r.case, {}).expects(r.decisive) for r in results)


def test_an_update_leaves_another_backends_file_alone(path):
    path.write_text(BY_DTYPE)
    update_baseline(path.parent, [result(case(backend="aot_eager"), "crash")])
    assert path.read_text() == BY_DTYPE
    assert known_failure(path.parent, backend="aot_eager") == "crash"
