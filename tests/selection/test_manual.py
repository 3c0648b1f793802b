"""The sample files in docs/rules.md are read as the page says."""

import re
from pathlib import Path

from pytest_e2e_accuracy.selection.expectations import Expectations
from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite
from tests.selection.samples import attempt, case

PAGE = (Path(__file__).parents[2] / "docs" / "rules.md").read_text()
SUITE = resolve_suite("huggingface")
ALBERT = case("AlbertForMaskedLM", suite="huggingface", dtype="float16")


def samples(folder, language):
    for number, text in enumerate(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)):
        (path := folder / f"{number}.{language}").write_text(text)
        yield path


def test_the_list(tmp_path):
    [path] = samples(tmp_path, "text")
    names = ["AlbertForMaskedLM", "BertForMaskedLM", "T5Small", "Qwen/Qwen3-0.6B"]
    assert model_names(SUITE, str(path)) == names


def test_the_rules(tmp_path):
    expectations = Expectations.load(SUITE, rules=[*samples(tmp_path, "toml")])
    assert expectations.notices == []
    expectation = expectations.for_case(ALBERT, {"torch": "2.12.0", "triton": "3.6.1"})
    assert expectation.expects(attempt("fail_accuracy", "albert.embeddings.LayerNorm.bias.grad"))


def test_both_baselines(tmp_path):
    loaded = [Expectations.load(SUITE, baseline=path) for path in samples(tmp_path, "csv")]
    assert [e.for_case(ALBERT, {}).expects(attempt("fail_accuracy")) for e in loaded] == [True] * 2
