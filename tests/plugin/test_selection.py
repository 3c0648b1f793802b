"""Options, collection and usage errors. Nothing here runs a case."""

import re
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.plugin.options.table import Settings
from tests.plugin.project import GOOD, Project

REPOSITORY = Path(__file__).parents[2]
SUITE = "--e2e-suite=models"


@pytest.fixture(autouse=True)
def project(pytester):
    pytester.makepyfile(test_own="def test_own(): pass")
    return Project(pytester.path, alpha=GOOD, beta=GOOD)


@pytest.fixture
def collect(pytester):
    def collect(*args):
        items, recorder = pytester.inline_genitems(*args)
        assert recorder.ret in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        return recorder.getcalls("pytest_collection_finish")[0].session.items if items else []

    return collect


def ids(items):
    return [item.nodeid for item in items]


def test_without_its_options_it_collects_and_imports_nothing(pytester):
    pytester.makepyfile(
        test_own="""
        import sys

        def test_own():
            loaded = {name.removeprefix("pytest_e2e_accuracy.") for name in sys.modules}
            assert not loaded & {"torch", "transformers", "selection", "isolation", "reports"}
        """
    )
    result = pytester.runpytest_subprocess("-W", "error")
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*workers*")


def test_the_default_matrix_leaves_out_the_users_tests(collect):
    assert ids(collect(SUITE)) == [
        f"models_float32_{mode}::{model}"
        for mode in ("training", "inference")
        for model in ("alpha", "beta")
    ]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("--dtype float16 --e2e-mode=inference -k beta", ["float16_inference::beta"]),
        ("--dtype=all -m 'float16 and training' -k alpha", ["float16_training::alpha"]),
        ("-m 'not e2e'", []),
        ("models_amp_bf16_training::beta", ["amp_bf16_training::beta"]),
        ("../models_float16_training::beta", ["float16_training::beta"]),
        ("models_float16_training", ["float16_training::alpha", "float16_training::beta"]),
        ("--e2e-bisect models_float32_training::beta", ["float32_training::beta"]),
        ("--e2e-bisect crash models_float32_training::beta", ["float32_training::beta"]),
        ("-k beta --deselect models_float32_training::beta", ["float32_inference::beta"]),
    ],
)
def test_selection(collect, args, expected):
    found = ids(collect(SUITE, "--strict-markers", *shlex.split(args)))
    assert found == [f"models_{rest}" for rest in expected]


def test_named_tests_are_collected_beside_the_cases(collect):
    found = ids(collect(SUITE, "test_own.py", "models_float32_training::beta"))
    assert found == ["test_own.py::test_own", "models_float32_training::beta"]


def test_shards_split_what_was_selected(collect, project):
    project.write(
        "took.csv",
        "suite,model,dtype,mode,seconds\nmodels,alpha,float32,training,900\n"
        "models,alpha,float16,training,9\nmodels,alpha,bfloat16,training,9\n",
    )
    args = (SUITE, "--dtype=all", "--e2e-mode=training", "-k", "alpha", "--e2e-durations=took.csv")
    first, second = (ids(collect(*args, f"--e2e-shard={n}/2")) for n in (1, 2))
    assert first == ["models_float32_training::alpha"]
    assert sorted(first + second) == sorted(ids(collect(*args)))


def test_the_reproduce_command_gives_back_the_very_case(collect, project):
    project.write("my list.txt", "Unlisted/Model-1.5\n")
    [item] = collect(
        *shlex.split(
            "--e2e-suite=huggingface '--e2e-models=my list.txt' --dtype=amp_fp16 "
            "--e2e-mode=inference --e2e-device=cuda:1 --e2e-reference-device=cpu "
            "--e2e-size=shallow "
            "--e2e-backend=a.b:c --e2e-import=x --e2e-import=y '--e2e-option=k=a b' --e2e-seed=4 "
            "--e2e-attention=eager --e2e-tolerance=2.5 --e2e-batch-size=3 --e2e-pretrained "
            "--e2e-torchbench=checkout --e2e-variant=dynamic --e2e-ranks=3 --e2e-min-compiled=80% "
            "--e2e-end-to-end-only"
        )
    )
    unset = [f.name for f in fields(Case) if getattr(item.case, f.name) == f.default]
    assert unset == ["source"]
    [again] = collect(*shlex.split(item.case.reproduce_command())[1:])
    assert again.case == item.case


def test_ini_settings_are_relative_to_their_file_and_yield_to_options(
    collect, pytester, monkeypatch
):
    pytester.makeini(
        """
        [pytest]
        e2e_suite = ./models
        e2e_dtype = bfloat16
        e2e_seed = 3
        e2e_tolerance = 2
        e2e_import =
            first
        """
    )
    monkeypatch.chdir(pytester.mkdir("elsewhere"))
    case = collect("--e2e-seed=5", "--e2e-import=second")[0].case
    assert (case.source, case.dtype) == (str(pytester.path / "models"), "bfloat16")
    assert (case.seed, case.tolerance, case.imports) == (5, 2.0, ("first", "second"))
    monkeypatch.chdir(pytester.path)
    assert ids(collect("--e2e-suite=")) == ["test_own.py::test_own"]


OWN_DTYPE = "def pytest_addoption(parser): parser.addoption('--dtype')"


@pytest.mark.parametrize(
    ("args", "dtype"),
    [
        ("--dtype=float16", "float16"),
        ("--dtype int8", "float32"),
        ("--dtype=float16 --e2e-dtype=bfloat16", "bfloat16"),
    ],
)
def test_beside_a_conftest_with_its_own_dtype(collect, pytester, args, dtype):
    pytester.makeconftest(OWN_DTYPE)
    item = collect(SUITE, *args.split())[0]
    assert item.case.dtype == dtype
    assert item.config.getoption("--dtype") in args


def test_notices_follow_the_collected_ids(pytester):
    pytester.makeconftest(OWN_DTYPE)
    result = pytester.runpytest(SUITE, "--dtype=int8", "--collect-only", "-q")
    result.stdout.fnmatch_lines(["*inference::beta", "", "note: --dtype=int8*"], consecutive=True)


@pytest.mark.parametrize(("option", "workers"), [("-v", 3), ("-s", 0), ("--sw", 0), ("-n2", 2)])
def test_the_number_of_workers(pytester, monkeypatch, option, workers):
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "3")
    pytester.makeconftest(
        """
        import pytest

        def pytest_configure(config):
            pytest.exit(f"{len(config.option.tx)} workers")
        """
    )
    pytester.runpytest(SUITE, option).stderr.fnmatch_lines([f"Exit: {workers} workers"])


def test_a_conftest_found_during_collection_can_still_define_dtype(pytester, project):
    project.write("deep/conftest.py", OWN_DTYPE)
    pytester.runpytest().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--e2e-suite=hugginface", "*did you mean 'huggingface'*"),
        ("--dtype=flaot16", "*did you mean 'float16'*"),
        ("--e2e-mode=train", "*did you mean 'training'*"),
        ("--e2e-size=tinny", "*did you mean 'tiny'*"),
        ("models_float32_training::alhpa", "*did you mean models_float32_training::alpha?"),
        ("beta", "*did you mean models_float32_training::beta?"),
        ("--e2e-timeout=nan", "*--e2e-timeout should be a number above 0, not 'nan'"),
        ("--e2e-repeat=0", "*--e2e-repeat should be a whole number above 0*"),
        ("--e2e-seed=-1", "*--e2e-seed should be*"),
        ("--e2e-card-memory=lots", "*such as 16GB*"),
        ("--e2e-meta=alone", "*KEY=VALUE*"),
        ("-o e2e_strict=perhaps", "*e2e_strict*perhaps*"),
        ("--e2e-shard=5/4", "*such as 2/4*"),
        ("--e2e-rules=absent.toml", "*absent.toml*"),
        ("--e2e-resume", "*needs --e2e-json*"),
        ("--e2e-batch-size=2", "*build() decides"),
        ("--dist=each -n2", "*several results*"),
        (
            "--e2e-suite= --e2e-json=out.json",
            "*--e2e-json does nothing without --e2e-suite, or a test*",
        ),
        ("--e2e-json=models", "*cannot write models: it is a folder"),
        ("--e2e-json=same --e2e-html=same", "*a file of their own"),
        *(
            (f"{option}=test_own.py/out", "*cannot write *test_own.py/out: Not a directory")
            for option in ("--e2e-json", "--e2e-html", "--e2e-csv", "--e2e-artifacts", "--junitxml")
        ),
    ],
)
def test_usage_errors(pytester, project, args, message):
    result = pytester.runpytest(SUITE, *args.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {message}"])
    assert not project.builds("alpha")


def test_in_this_repository_a_models_name_implies_the_suite():
    def collected(*args):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *args]
        return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True).stdout

    assert re.findall(r"\S+::\S+", collected("-k", "AlbertForMaskedLM")) == [
        "huggingface_float32_training::AlbertForMaskedLM",
        "huggingface_float32_inference::AlbertForMaskedLM",
    ]
    assert "huggingface_" not in collected("-k", "AlbertForMaskedLM", __file__)


def test_every_option_is_documented(pytester):
    flags = set(re.findall(r"^  (--e2e-[a-z-]+)", pytester.runpytest("--help").stdout.str(), re.M))
    assert len(flags) == len(fields(Settings))
    page = (REPOSITORY / "docs" / "options.md").read_text()
    assert set(re.findall(r"--e2e-[a-z][a-z-]+", page)) == flags
