import pytest

from pytest_e2e_accuracy.case import DTYPES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.matrix import expand, parse_dtypes, parse_modes
from pytest_e2e_accuracy.selection.suites import Suite, model_names, resolve_suite


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "my [new]::models").mkdir()
    for name in ("Net.py", "b.py", "_shared.py", "conftest.py", "notes.md", "b.rules.toml"):
        (folder / name).touch()
    return folder


def test_a_named_suite_brings_its_list_and_rules():
    suite = resolve_suite(" HuggingFace")
    assert (suite.name, suite.source) == ("huggingface", "")
    assert suite.rules.name == "huggingface.rules.toml"
    assert "AlbertForMaskedLM" in model_names(suite)


def test_a_folder_of_models(folder):
    suite = resolve_suite(str(folder))
    assert (suite.name, suite.source, suite.rules) == ("my_new_models", str(folder), None)
    assert model_names(suite) == ["Net", "b"]
    (folder / "rules.toml").touch()
    assert resolve_suite(str(folder)).rules == folder / "rules.toml"


def test_the_current_folder_goes_by_its_name(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert resolve_suite(".").name == "my_new_models"


def test_a_single_file(folder):
    suite = resolve_suite(str(folder / "b.py"))
    assert (suite.name, model_names(suite), suite.rules) == ("b", ["b"], folder / "b.rules.toml")


def test_a_users_list_replaces_the_suites_own(folder, tmp_path):
    (path := tmp_path / "list.txt").write_text("net\nmissing\n")
    assert model_names(resolve_suite(str(folder)), str(path)) == ["Net", "missing"]


def test_another_packages_suite():
    speech = Suite("speech", "acme.speech")
    assert resolve_suite("speech", [speech]) is speech
    with pytest.raises(InputError, match="no list of its own"):
        model_names(speech)
    with pytest.raises(InputError, match="two suites are named"):
        resolve_suite("speech", [Suite("huggingface", "acme.speech")])
    with pytest.raises(InputError, match="may hold only"):
        Suite("a::b", "acme.speech")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hugginface", "did you mean 'huggingface'"),
        ("", "unknown suite ''"),
        ("Nett.py", r"no such file or folder; did you mean 'Net\.py'"),
        ("notes.md", "goes in --e2e-models"),
        ("..", "no models"),
    ],
)
def test_a_wrong_suite(folder, monkeypatch, text, message):
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match=message):
        resolve_suite(text)


def test_axes():
    assert parse_dtypes("all") == list(DTYPES)
    assert parse_dtypes(" Float16, amp_bf16,float16,") == ["float16", "amp_bf16"]
    assert parse_modes("both") == parse_modes("training,inference") == ["training", "inference"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flaot16", "did you mean 'float16'"),
        ("float32,fp16", "'fp16'; did you mean 'float16'"),
        ("all,int8", "unknown dtype 'int8'"),
        (",", "Choose from: float32"),
    ],
)
def test_a_wrong_dtype(text, message):
    with pytest.raises(InputError, match=message):
        parse_dtypes(text)


def test_expanding_keeps_the_other_settings():
    cases = expand(Case("s", "", seed=7), ["a", "b"], ["float16"], ["training", "inference"])
    assert [case.id for case in cases] == [
        "s_float16_training::a",
        "s_float16_training::b",
        "s_float16_inference::a",
        "s_float16_inference::b",
    ]
    assert {case.seed for case in cases} == {7}
