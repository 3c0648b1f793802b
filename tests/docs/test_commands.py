"""Every command in the manual runs, or is listed here with the reason why it does not."""

import argparse
import re
import runpy
import shlex
import shutil
import sys

import pytest

from tests.docs.pages import ROOT, examples
from tests.docs.reader import Reader

COMMANDS = examples("sh")
NOT_RUN = {
    r"^\.ci/|^\./dev (--\w+ )?(pytest( -n \d| --dist\S+| tests/\S+)*|COMMAND)$": "these tests",
    r"^pip install /path/to/": "tests/install installs the package",
    r"^pip install 'pytest-e2e-accuracy\[": "CI installs each extra, for tests/extras",
    r"^git clone https:": "it needs the network",
    r"^git bisect run$": "tests/plugin/test_bisect.py runs git itself",
    r"^python repro\.py$": "triage writes that script, and tests/triage runs it",
}
# Other pytest commands check their first case, with the backend `eager`.
ONLY_COLLECTED = {
    r"--e2e-device=(cuda|xpu)": "it needs a card",
    r"--e2e-repeat=": "tests/plugin/test_bisect.py runs it, on a smaller model",
    r"--tx": "it needs other machines",
    r"--e2e-suite=torchbench": "it needs TorchBench",
    r"--e2e-variant=": "the backend `eager` does not suit them all, and tests/variants runs each",
}
RESULTS = ("RESULTS.json", "results.json", "all.json", "1.json", "2.json", "old.json", "new.json")
RESULTS += ("OLD", "NEW")


def listed(table, command):
    return any(re.search(pattern, command) for pattern in table)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    reader = Reader(tmp_path_factory.mktemp("results"))
    reader.checks_one_case("pytest --e2e-suite=models --e2e-mode=training --e2e-json=results.json")
    return reader.folder / "results.json"


@pytest.mark.parametrize(
    "example", [each for each in COMMANDS if not listed(NOT_RUN, each.text)], ids=str
)
def test_command(example, reader, request, monkeypatch):
    command = re.sub(r"^(\./dev|git bisect run) ", "", example.text)
    match shlex.split(re.sub(r"^([A-Z_]+=\S+ )*", "", command)):
        case ["pytest", *_] if listed(ONLY_COLLECTED, command):
            reader.collects(command)
        case ["pytest", *_]:
            reader.checks_one_case(command, cwd=ROOT if example.text.startswith("./dev") else None)
        case ["e2e-accuracy", name]:
            assert name in reader.types(f"{command} --help")
        case ["e2e-accuracy", *_]:
            for name in RESULTS:
                shutil.copy(request.getfixturevalue("results"), reader.folder / name)
            reader.types(command)
        case ["python", "-m", module, *arguments] if module.startswith("benchmarks."):
            monkeypatch.chdir(reader.folder)
            assert left_unparsed(module, arguments, monkeypatch) == []
        case _:
            pytest.fail(f"teach this test to run {command!r}, or give the reason in NOT_RUN")


class Parsed(BaseException):
    pass


def left_unparsed(module, arguments, monkeypatch):
    """Benchmarks take minutes to hours, so one is stopped once it has read its command line."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(parser, *args, **kwargs):
        monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse)
        raise Parsed(*parse(parser, *args, **kwargs)[1])

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    path = ROOT / module.replace(".", "/")
    with pytest.raises(Parsed) as stop:
        runpy.run_path(str(path if path.is_dir() else path.with_suffix(".py")), run_name="__main__")
    return list(stop.value.args)


@pytest.mark.parametrize("pattern", [*NOT_RUN, *ONLY_COLLECTED])
def test_each_exception_is_still_needed(pattern):
    assert any(re.search(pattern, example.text) for example in COMMANDS)
