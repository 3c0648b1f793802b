"""In this repository, naming a listed model is enough: `pytest -k AlbertForMaskedLM`."""

import re

import pytest

from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite

SUITE = "huggingface"


# A wrapper, to come before the plugin's own.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config):
    if config.option.e2e_suite is None and names_a_case(config):
        config.option.e2e_suite = SUITE
    return (yield)


def names_a_case(config):
    if arguments := config.option.file_or_dir:
        return any(argument.startswith(f"{SUITE}_") for argument in arguments)
    words = re.findall(r"(?<!not )\b\w+", config.option.keyword)
    models = model_names(resolve_suite(SUITE)) if words else []
    return any(word.casefold() == model.casefold() for word in words for model in models)
