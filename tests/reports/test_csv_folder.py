"""Runs that share a folder of result CSVs."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_e2e_accuracy.reports.json_file import write_run
from tests.reports.samples import failing, result, run

WRITE = "report r.json --csv csv"
PLAIN = Path("csv/huggingface/float16/inductor_huggingface_float16_training_cuda_accuracy.csv")


def table(path=PLAIN, columns=("name", "accuracy")):
    rows = csv.DictReader(path.read_text().splitlines())
    return [" ".join(row[name] for name in columns) for row in rows]


def test_a_run_replaces_its_own_rows_and_a_lost_case_has_none(command):
    odd = "='a', \"b\" #c"
    command(WRITE, r=run(result("A"), result("B"), result("C"), result(odd)))
    command(WRITE, r=run(failing("B"), lost=["huggingface_float16_training::C"]))
    assert table() == [f"'{odd} pass", "A pass", "B fail_accuracy"]


@pytest.mark.parametrize("order", ["eager inductor a:b", "inductor a:b eager eager"])
def test_each_backend_has_a_file_and_inductor_the_plain_name(command, order):
    for backend in order.split():
        command(WRITE, r=run(result("A", case={"backend": backend})))
    found = {p.name.partition("cuda_")[2]: table(p, ["backend"]) for p in PLAIN.parent.iterdir()}
    assert found == {
        "accuracy.csv": ["inductor"],
        "eager_accuracy.csv": ["eager"],
        "a_b_accuracy.csv": ["a:b"],
    }


def test_intels_scripts_find_one_file_for_a_category(command):
    for other in ({}, {"variant": "ddp"}, {"backend": "eager"}, {"device": "cpu"}):
        command(WRITE, r=run(result("A", case=other)))
    assert list(Path("csv").rglob("*_cuda_accuracy.csv")) == [PLAIN]
    assert len({path.name for path in Path("csv").rglob("*.csv")}) == 4


def test_a_variants_file_under_the_plain_name_gives_up_its_rows(command):
    old = Path("csv", "ddp", *PLAIN.parts[1:])
    old.parent.mkdir(parents=True)
    old.write_text("dev,name,batch_size,accuracy\ncuda,A,1,pass\n")
    command(WRITE, r=run(failing("A", case={"variant": "ddp"})))
    assert [table(path) for path in old.parent.iterdir()] == [["A fail_accuracy"]]


def test_rows_that_others_wrote_or_saved_stay_with_their_columns(command):
    PLAIN.parent.mkdir(parents=True)
    PLAIN.write_text("dev;name;accuracy;ticket\r\ncuda;Z;OOM;17\r\n", encoding="utf-16")
    command(WRITE, r=run(result("A")))
    assert table(columns=("name", "accuracy", "ticket")) == ["A pass ", "Z OOM 17"]


def test_a_spreadsheets_total_and_empty_rows_are_no_models(command):
    command(WRITE, r=run(result("A")))
    commas = "," * PLAIN.read_text().splitlines()[0].count(",")
    PLAIN.write_text(f"{PLAIN.read_text()}{commas}\nTotal{commas}\n")
    command(WRITE, r=run(result("B")))
    assert table() == ["A pass", "B pass"]


@pytest.mark.parametrize("text", ["cuda,Z,1,OOM\n", "dev,name,accuracy\ncuda,,OOM\n"])
def test_a_file_that_cannot_be_read_is_not_overwritten(command, text):
    PLAIN.parent.mkdir(parents=True)
    PLAIN.write_text(text)
    done = command(WRITE, r=run(result("A")))
    assert (done.code, PLAIN.read_text()) == (2, text)
    assert "mend or remove it" in done.err


def test_writers_at_once_lose_no_row(tmp_path):
    script = """if True:
        import sys
        from pytest_e2e_accuracy.cli import main
        for name in sys.argv[1:]:
            assert main(["report", f"{name}.json", "--csv=csv"]) == 0
    """
    names = [f"M{number:02}" for number in range(60)]
    for name in names:
        write_run(tmp_path / f"{name}.json", run(result(name)))
    commands = ([sys.executable, "-c", script, *names[start::4]] for start in range(4))
    writers = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert table(tmp_path / PLAIN, ["name"]) == names
