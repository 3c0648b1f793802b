"""What every reader of a table shares: titles, totals, joined files and numbers."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports.incumbent_csv import read_csvs
from pytest_e2e_accuracy.selection.baselines.lookup import Baseline
from pytest_e2e_accuracy.selection.durations import load_durations
from pytest_e2e_accuracy.selection.lists import read_list
from pytest_e2e_accuracy.selection.tables.cells import real_number, whole_number
from tests.selection.samples import case
from tests.selection.saved_forms import damaged, seeded, untidy_table

NAME = "inductor_zoo_float32_training_cpu_accuracy.csv"


def baseline(path, notify):
    entries = Baseline(path, "zoo", notify).file_for(case()).entries
    return {
        model: (*e.statuses.values(), e.graph_breaks) for (model, _), (e, *_) in entries.items()
    }


def durations(path, notify):
    estimate = load_durations(path, notify).estimate
    return [round(estimate(case(model))) for model in ("Net", "Big")]


def results(path, notify):
    found = read_csvs(path, notify).results
    return {r.case.id.lower(): (r.outcome, len(r.attempts), r.case.seed) for r in found}


# The reader, a file's lines, a spreadsheet's sum of them, and what the file means.
TABLES = {
    "list": (
        lambda path, notify: read_list(path, ["Net", "Big"], notify),
        ["name,batch", "Net,8E+00", "Big,16.0"],
        "Total,24",
        ["Net", "Big"],
    ),
    "baseline": (
        baseline,
        ["name,accuracy,graph_breaks", "Net,pass,4E+00", "Big,OOM,2.0"],
        "Grand total,,6",
        {"net": ("pass", 4), "big": ("OOM", 2)},
    ),
    "durations": (
        durations,
        [
            "suite,model,dtype,mode,variant,seconds",
            "zoo,Net,float32,training,,1.2E+01",
            "zoo,Big,float32,training,none,300",
        ],
        ",Sum:,,,,312",
        [12, 300],
    ),
    "results": (
        results,
        ["dev,name,batch_size,accuracy,seed", "cpu,Net,8,pass,1 234", "cpu,Big,8,OOM,-7"],
        "Total,,16",
        {
            "zoo_float32_training::net": ("passed", 1, 1234),
            "zoo_float32_training::big": ("failed", 1, -7),
        },
    ),
}


@pytest.mark.parametrize("kind", TABLES)
@seeded
@given(titled=st.booleans(), summed=st.booleans(), copies=st.integers(1, 2), data=st.data())
def test_the_same_however_saved_and_every_row_left_out_is_named(
    tmp_path, kind, titled, summed, copies, data
):
    read, lines, total, meaning = TABLES[kind]
    lines = ["Nightly of 3 March"] * titled + (lines + [total] * summed) * copies
    (path := tmp_path / NAME).write_bytes(data.draw(untidy_table([x.split(",") for x in lines])))
    notices = []
    assert read(path, notices.append) == meaning
    kinds = [notice.partition(": read as a ")[2][:5] for notice in notices]
    assert kinds == ["title"] * titled + ["total"] * summed * copies


@pytest.mark.parametrize("kind", TABLES)
@seeded
@given(data=st.data())
def test_a_damaged_table_is_read_or_refused_by_its_name(tmp_path, kind, data):
    read, lines, _, _ = TABLES[kind]
    (path := tmp_path / NAME).write_bytes(data.draw(damaged("\n".join(lines))))
    refusal = f"{path}:"
    try:
        read(path, [].append)
    except InputError as error:
        refusal = str(error)
    assert refusal.startswith(f"{path}:")


@pytest.mark.parametrize("kind", ["baseline", "durations", "results"])
def test_data_above_the_header_is_no_title_and_a_bare_header_is_remarked(tmp_path, kind):
    read, (header, first, second), _, _ = TABLES[kind]
    (path := tmp_path / NAME).write_text(f"{first}\n{header}\n{second}")
    with pytest.raises(InputError, match=r"csv:1: .*header"):
        read(path, [].append)
    path.write_text(header)
    read(path, (notices := []).append)
    assert set(notices) == {f"{path}: no rows under the header"}


def test_a_model_may_be_called_total(tmp_path):
    (path := tmp_path / NAME).write_text("Net,8\ntotal,8\n")
    assert read_list(path, ["total"]) == ["Net", "total"]
    path.write_text("name,accuracy,graph_breaks\ntotal,OOM,2\n")
    assert baseline(path, pytest.fail) == {"total": ("OOM", 2)}


@seeded
@given(st.integers(0, 10**15), st.sampled_from(["{}", "{}.0", "{},00", "{:E}", "{:,}", "{:,}.0"]))
def test_a_whole_number_is_read_exactly_or_called_ambiguous(number, form):
    cell = form.format(Decimal(number))
    for written in (cell, cell.translate(str.maketrans(",.", ".,"))):
        if form == "{:,}" and number in range(1000, 10**6, 1000):
            with pytest.raises(InputError, match="may mean"):
                whole_number("n", written)
        else:
            assert whole_number("n", written) == number


@pytest.mark.parametrize(
    ("cell", "value"),
    [("1.250", 1.25), ("12,5", 12.5), ("0,125", 0.125), ("1.234,5", 1234.5), ("1 234", 1234)],
)
def test_decimal_marks(cell, value):
    assert real_number("n", cell) == value


@pytest.mark.parametrize(
    "cell", ["4.5", "4.000", "-1", "nan", "1e999", "1_0", "1,2,3", "", "9" * 99]
)
def test_what_is_no_whole_number(cell):
    with pytest.raises(InputError, match=r"^n (must be a whole number|.* may mean 4 or 4000)"):
        whole_number("n", cell)
