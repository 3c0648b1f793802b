import csv

import pytest

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports.csv_folder import write_csvs
from pytest_e2e_accuracy.reports.incumbent_csv import read_csvs
from pytest_e2e_accuracy.result import Outcome, Status
from tests.reports.samples import attempt, failing, flaky, result, run

NAME = "inductor_timm_models_amp_bf16_training_xpu_accuracy.csv"
HEADER = "dev,name,batch_size,accuracy,calls_captured\n"
TABLE = HEADER + "xpu,a,8,pass,10\nxpu,b,8,eager_2nd_run_OOM,0\nxpu,c,8,pass_due_to_skip,0\n"


def rows_of(folder):
    (path,) = folder.rglob("*.csv")
    return list(csv.reader(path.read_text().splitlines()))


def test_folders_file_names_and_leading_columns(tmp_path):
    counts = {"calls_captured": 99, "graphs": 2, "graph_breaks": 1, "fallbacks_to_eager": 7}
    plain = result("A", attempt(batch_size=2, compilation=counts), case={"device": "cuda:1"})
    write_csvs(tmp_path, run(plain, failing("A", case={"variant": "ddp"})))
    path = "huggingface/float16/inductor_huggingface_float16_training_cuda_accuracy.csv"
    header, row = (tmp_path / path).read_text().splitlines()
    assert header.startswith(HEADER.strip() + ",unique_graphs,graph_breaks,size,tolerance")
    assert row.startswith("cuda,A,2,pass,99,2,1,tiny,1")
    assert dict(zip(header.split(","), row.split(","), strict=True))["fallbacks_to_eager"] == "7"
    assert "fail_accuracy" in (tmp_path / "ddp" / path.replace("cuda", "cuda_ddp")).read_text()
    assert {r.case.variant for r in read_csvs(tmp_path).results} == {"", "ddp"}


def test_our_extra_statuses_become_failures_and_come_back(tmp_path):
    write_csvs(tmp_path, run(*(result(status, attempt(status=status)) for status in Status)))
    assert {row[1]: row[3] for row in rows_of(tmp_path)[1:] if row[1] != row[3]} == {
        "crash": "fail_to_run",
        "not_compiled": "fail_to_run",
        "inconclusive": "fail_accuracy",
        "skipped": "pass_due_to_skip",
    }
    assert {r.case.model: r.status for r in read_csvs(tmp_path).results} == {s: s for s in Status}


def test_names_are_neither_formulas_nor_paths(tmp_path):
    name = '=HYPERLINK("x","y")'
    write_csvs(tmp_path / "out", run(failing(name, "@SUM(1)", case={"suite": "../up"})))
    header, row = rows_of(tmp_path / "out")
    assert (row[1], row[header.index("worst_key")]) == (f"'{name}", "'@SUM(1)")
    assert read_csvs(tmp_path / "out").results[0].case.model == name


def test_an_incumbents_file(tmp_path):
    (path := tmp_path / NAME).write_text(TABLE)
    assert [(r.case.id, r.case.device, r.status) for r in read_csvs(path).results] == [
        ("timm_models_amp_bf16_training::a", "xpu", Status.PASS),
        ("timm_models_amp_bf16_training::b", "xpu", Status.OOM),
        ("timm_models_amp_bf16_training::c", "xpu", Status.SKIPPED),
    ]


def test_an_expected_failure_and_a_flaky_pass_come_back_as_such(tmp_path):
    saved = run(failing("A", outcome=Outcome.EXPECTED_FAILURE), flaky("B"), failing("C"))
    write_csvs(tmp_path, saved)
    assert [r.outcome for r in read_csvs(tmp_path).results] == [r.outcome for r in saved.results]


def test_a_model_that_was_run_again_takes_its_last_row(tmp_path):
    (tmp_path / NAME).write_text(TABLE + "xpu,b,8,pass,10\n")
    again = read_csvs(tmp_path).results[1]
    assert (again.status, again.outcome) == (Status.PASS, Outcome.FLAKY)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (NAME, HEADER + "xpu,a,8,fail_acuracy,1", ":2: .*did you mean 'fail_accuracy'"),
        (NAME, HEADER + "xpu,a,8", ":2: a row needs a name and an accuracy"),
        (NAME, TABLE.removeprefix(HEADER), "must start with the header"),
        ("results.csv", TABLE, "the name must give the category"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_csvs(tmp_path / name)


def test_compare_holds_our_results_against_the_incumbents(command, tmp_path):
    (tmp_path / NAME).write_text(TABLE)
    ours = failing("a", case={"suite": "timm_models", "dtype": "amp_bf16", "device": "xpu:0"})
    done = command(f"compare {NAME} new.json", new=run(ours))
    assert done.code == 1
    warnings = [row for row in done.rows("1 regression") if row.startswith("Warning")]
    assert warnings == [f"Warning: size differs in 1 case: full in {NAME}, tiny in new.json"]
    assert done.rows("Environment") == [f"Not known: no environment in {NAME}."]
