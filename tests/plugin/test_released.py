"""What has been released keeps working. Add to these lists, and never take anything out.

`tests/reports/test_json_file.py` holds the results format, and `test_fixture.py` the fixture.
"""

import dataclasses
import inspect
import pkgutil

import pytest

import pytest_e2e_accuracy
from pytest_e2e_accuracy import cli
from tests.plugin.project import GOOD, TRAINING, WRONG, Project

OPTIONS = """
    suite dtype mode variant ranks models device reference_device size backend import option
    attention batch_size pretrained torchbench seed tolerance rules no_default_rules expected strict
    shard durations repeat resume timeout cases_per_card card_memory cache_dir triage triage_budget
    bisect json html csv artifacts meta end_to_end_only
"""
VARIANTS = """
    ddp ddp_static_graph fsdp eager_device dynamic optimizer generate export aot_inductor freezing
    max_autotune cpp_wrapper cudagraphs channels_last checkpointing
"""
COMMANDS = {
    "merge": "--output --csv",
    "compare": "--all --against-first --markdown --github-annotations",
    "report": "--html --junit --strict-junit --csv --markdown --github-annotations",
    "history": "--markdown",
    "update-baseline": "BASELINE",
    "durations": "--output",
}


def test_options_and_ini_settings(pytester):
    words = pytester.runpytest_subprocess("--help").stdout.str().replace("=", " ").split()
    flags = {f"--e2e-{name.replace('_', '-')}" for name in OPTIONS.split()}
    assert flags | {f"e2e_{name}" for name in OPTIONS.split()} <= set(words)


def test_ids(tmp_path):
    options = ("--e2e-suite=models", "--dtype=all", "--e2e-variant=all", "--collect-only", "-q")
    assert set(Project(tmp_path, net=GOOD).run(*options).outlines) >= {
        f"models_{dtype}_{mode}{variant}::net"
        for dtype in ("float32", "bfloat16", "float16", "amp_bf16", "amp_fp16")
        for mode in ("training", "inference")
        for variant in ("", *(f"_{name}" for name in VARIANTS.split()))
    }


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["-k", "good"], 0),
        (["-k", "wrong"], 1),
        (["--e2e-variant=freezing"], 1),
        (["--e2e-dtype=bf16"], 4),
        (["-k", "nothing"], 5),
        (["--e2e-bisect", "--e2e-dtype=bf16"], 125),
    ],
)
def test_exit_codes(tmp_path, arguments, code):
    assert Project(tmp_path, good=GOOD, wrong=WRONG).run(*TRAINING, *arguments).ret == code


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert set(COMMANDS[command].split()) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("selection.suites:Suite", "name builder source model_list rules"),
        ("suites.workload:Workload", "module inputs second_inputs resized_inputs"),
    ],
)
def test_imports(name, fields):
    found = pkgutil.resolve_name(f"pytest_e2e_accuracy.{name}")
    assert found is getattr(pytest_e2e_accuracy, found.__name__)
    assert " ".join(field.name for field in dataclasses.fields(found)).startswith(fields)


def test_the_rest_of_what_suites_and_scripts_use():
    error = pkgutil.resolve_name("pytest_e2e_accuracy.suites.workload:UnknownModelError")
    assert issubclass(error, Exception)
    arguments = "model inputs dtype mode device backend variant compile seed tolerance"
    assert " ".join(inspect.signature(pytest_e2e_accuracy.check).parameters).startswith(arguments)
