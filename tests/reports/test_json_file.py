import json
import math
import resource
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports.html import write_html
from pytest_e2e_accuracy.reports.json_file import RunWriter, read_run, write_run
from pytest_e2e_accuracy.reports.junit import write_junit
from pytest_e2e_accuracy.reports.text import summary
from pytest_e2e_accuracy.result import Triage
from pytest_e2e_accuracy.results_json import parse_results
from tests.reports.samples import HOSTILE, attempt, failing, flaky, key, result, run

# Never regenerate it: files like it are in users' archives.
FORMAT_1 = Path(__file__).with_name("format_1.json")


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        yield path, value
        return
    for name, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(child, (*path, name))


def test_a_stored_format_1_file_opens_whole(tmp_path):
    write_run(tmp_path / "again.json", read_run(FORMAT_1))
    again = dict(leaves(json.loads((tmp_path / "again.json").read_text())))
    stored = dict(leaves(json.loads(FORMAT_1.read_text())))
    # The command is derived from the case, and may be spelt otherwise by a later version.
    assert [p for p, value in stored.items() if p[-1] != "reproduce" and again[p] != value] == []
    assert len(stored) > 250


def test_a_run_comes_back_the_same_from_strict_json(tmp_path):
    broken = result(HOSTILE + "\udc80", attempt(key("logits", math.inf)), triage=Triage(module=""))
    saved = run(broken, flaky("B"), lost=["a::b"], shard=(2, 4), started="2026-01-02T03:04:05Z")
    write_run(tmp_path / "new" / "r.json", saved)
    data = json.loads((tmp_path / "new" / "r.json").read_text(), parse_constant=pytest.fail)
    assert (data["format"], data["shard"]) == (1, [2, 4])
    assert data["cases"][0]["failing_keys"] == ["logits"]
    assert read_run(tmp_path / "new" / "r.json") == saved


def test_the_file_is_whole_after_every_result_and_when_it_can_grow_no_more(tmp_path):
    path, results = tmp_path / "r.json", (failing("A"), flaky("B"), result("C"))
    writer = RunWriter(path, run(lost=[r.case.id for r in results]))
    for done, finished in enumerate(results[:2], 1):
        writer.add(finished)
        assert read_run(path).results == results[:done]

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 100, limits[1]))
    try:
        with pytest.raises(InputError, match="cannot write"):
            writer.add(results[2])
        with pytest.raises(InputError, match="cannot write"):
            write_run(path, run(*results))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_run(path).lost == [results[2].case.id]

    writer.add(results[2])
    assert read_run(path) == run(*results)
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_cut_anywhere_says_that_it_is_cut_short(tmp_path):
    path = tmp_path / "r.json"
    write_run(path, run(failing("é, ] }")))
    content = path.read_text().rstrip()
    for length in range(len(content)):
        with pytest.raises(InputError, match="cut short"):
            parse_results(content[:length], path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_another_tool_reads_the_same(tmp_path, encoding):
    text = json.dumps(json.loads(FORMAT_1.read_text()), indent=4, sort_keys=True)
    (tmp_path / "r.json").write_text(text, encoding=encoding, newline="\r\n")
    assert read_run(tmp_path / "r.json") == read_run(FORMAT_1)


def with_cases(*changes):
    return json.dumps({"format": 1, "cases": [result("A").to_json() | one for one in changes]})


BAD_FILES = {
    "newer format 2": '{"format": 2, "cases": {}}',
    'no "format"': "[1, 2]",
    'no "cases"': '{"format": 1}',
    "r.json:1: not a results file": "<testsuite/>",
    "nested deeper than the limit": "[" * 100_000,
    "the limit of 20": '{"format": 1, "cases": [], "environment": ' + '{"a":' * 20 + "1" + "}" * 21,
    '"shard" should be': '{"format": 1, "cases": [], "shard": [5, 4]}',
    "got `str` - at `selected`": '{"format": 1, "cases": [], "selected": "a::b"}',
    "case 1: Expected `str`, got `int` - at `model`": with_cases({"model": 7}),
    "case 1: it has no attempts": with_cases({"attempts": []}),
    "case 1: its status is crash": with_cases({"status": "crash"}),
    "case 2: .*::A is there twice": with_cases({}, {}),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, message):
    (tmp_path / "r.json").write_text(BAD_FILES[message])
    with pytest.raises(InputError, match=message):
        read_run(tmp_path / "r.json")


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from([None, -1, 0.5, math.nan, 10**400, "", "x", [], [1], {"a": []}]))
def test_a_damaged_value_is_refused_or_can_be_reported(tmp_path_factory, data, value):
    content = json.loads(FORMAT_1.read_text())
    path = data.draw(st.sampled_from([path for path, _ in leaves(content)]))
    *parents, last = path[: data.draw(st.integers(max(1, len(path) - 1), len(path)))]
    holder = content
    for name in parents:
        holder = holder[name]
    holder[last] = value
    file = tmp_path_factory.getbasetemp() / "damaged.json"
    file.write_text(json.dumps(content))
    try:
        damaged = read_run(file)
    except InputError:
        return
    write_html(file.with_suffix(".html"), damaged)
    write_junit(file.with_suffix(".xml"), damaged, red=bool, merge_into_existing=False)
    assert f"{len(damaged.results) + len(damaged.lost)} case" in summary(damaged)[0]
