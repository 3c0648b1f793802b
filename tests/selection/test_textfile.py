import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.baselines.lookup import Baseline
from pytest_e2e_accuracy.selection.durations import load_durations
from pytest_e2e_accuracy.selection.lists import read_list
from pytest_e2e_accuracy.selection.rules.from_toml import read_toml_rules
from pytest_e2e_accuracy.selection.rules.from_yaml import read_yaml_rules
from pytest_e2e_accuracy.selection.tables.rows import split_rows
from pytest_e2e_accuracy.textfile import MAX_BYTES, MAX_LINES, read_saved, read_text, replace_file
from tests.selection.saved_forms import saved, seeded, untidy_table

words = st.text("abc019_./-", min_size=1, max_size=8)


def read_rows(path):
    return split_rows(read_text(path), path)


@seeded
@given(saved(["first", "café", "last"]))
def test_text_is_the_same_in_every_encoding_and_can_be_saved_back(tmp_path, content):
    (path := tmp_path / "file").write_bytes(content)
    word = "caf\udce9" if b"f\xe9" in content else "café"  # In Windows-1252, it is a stray byte.
    assert read_text(path).removesuffix("\n") == f"first\n{word}\nlast"
    # A mark is written in this machine's byte order.
    big_endian = content.startswith(codecs.BOM_UTF16_BE)
    expected = content.decode("utf-16").encode("utf-16") if big_endian else content
    assert read_saved(path).encode() == expected


@pytest.mark.parametrize(
    ("read", "name", "text"),
    [
        (read_list, "list.txt", "Modèles de nuit:\n{}\xa0 # café\n"),
        (read_toml_rules, "r.toml", '# café\n[[rule]]\nmodel="{}"\nexpect="skip"\nreason="é"'),
        (lambda path: read_yaml_rules(path, print), "r.yaml", "# café\nskip:\n  all:\n  - {}"),
        (
            lambda path: Baseline(path, "s", print),
            "b.csv",
            "name;accuracy;note\n\u201c{}\u201d;pass;é",
        ),
        (
            load_durations,
            "d.csv",
            "suite,model,dtype,mode,variant,seconds\né,{},float32,training,,1",
        ),
    ],
)
def test_a_stray_byte_matters_only_in_a_name(tmp_path, read, name, text):
    (path := tmp_path / name).write_text(text.format("Bert"), "cp1252")
    assert read(path)
    path.write_text(text.format("Bért"), "cp1252")
    with pytest.raises(InputError, match=rf"{name}:\d.* is not text in UTF-8 or UTF-16: save"):
        read(path)


@seeded
@given(st.lists(st.lists(words, min_size=1, max_size=4), min_size=1, max_size=4), st.data())
def test_cells_survive_any_way_of_saving(tmp_path, rows, data):
    (path := tmp_path / "table").write_bytes(data.draw(untidy_table(rows)))
    assert [[cell.lower() for cell in row.cells] for row in read_rows(path)] == rows


@pytest.mark.parametrize(
    ("line", "cells"),
    [
        ('"a, b";1,5', ("a, b", "1,5")),
        ('"say ""hi""",2', ('say "hi"', "2")),
        ('"a # b",c#d # comment', ("a # b", "c#d")),
        ("a,#REF!,c", ("a", "#REF!", "c")),
        ("a,,c,,", ("a", "", "c")),
        ("\u201ca\u201d,\u00a08\u200b", ("a", "8")),
        ("\ufeffa|8", ("a", "8")),
    ],
)
def test_cells_of_a_line(tmp_path, line, cells):
    (path := tmp_path / "table").write_text(
        f'sep=;\n"# quoted comment",,\n;;\n{line}\n```', "utf-8"
    )
    assert [(row.line, row.cells) for row in read_rows(path)] == [(4, cells)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'a\n"b,8\nc\n', "table:2: a quote is not closed"),
        (b"PK\x03\x04 a spreadsheet", "table:1: not a text file"),
        ("a\nb".encode("utf-16")[:-1], "table: not text in utf-16: truncated"),
        (b"a\n" + b"x" * 10_001, "table:2: longer than the limit"),
        (b"a\n" * (MAX_BYTES // 2 + 1), "larger than the limit of 16 MiB"),
        (b"a\r" * (MAX_LINES + 1), "longer than the limit of 200000 lines"),
    ],
    ids=["quote", "binary", "cut short", "long line", "large", "many lines"],
)
def test_refusals_name_the_line(tmp_path, content, message):
    (path := tmp_path / "table").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_rows(path)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "Is a directory")])
def test_a_path_that_is_no_file(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / name)


def test_too_large_a_file_is_refused_by_its_size_alone(tmp_path):
    with (path := tmp_path / "sparse").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read_text(path, max_bytes=2**31)


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    replace_file(link, ["é", b"!"])
    assert (target.read_text("utf-8"), target.stat().st_mode & 0o777) == ("é!", 0o600)
