"""The table of options. A field of `Settings` is an option, its ini setting and its value."""

# ruff: noqa: RUF009 - `_row` returns a `field`.

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pytest

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.plugin.options import values

T = TypeVar("T")
BRIEFING = "e2e_briefing"
"""The key in xdist's `workerinput` under which a worker gets its instructions."""


class _Option(NamedTuple):
    metavar: str
    help: str
    parse: Callable[[str], object]
    name: str


def _row(
    default: T, metavar: str, help: str, parse: Callable[[str], object] = str, name: str = ""
) -> T:
    """A default of False makes a switch, and one of () an option that can be repeated."""
    return field(default=default, metadata={"option": _Option(metavar, help, parse, name)})


@dataclass(frozen=True, eq=False, repr=False)  # Every pytest run pays for what is generated.
class Settings:
    """A field with the name of a field of `Case` goes into every case."""

    suite: str = _row("", "SUITE", "a suite's name, a .py file with build(), or a folder of them")
    dtypes: str = _row(
        "",
        "LIST",
        "float32 (default), bfloat16, float16, amp_bf16, amp_fp16, all of these, tf32 or as_built; "
        "also --dtype",
        name="dtype",
    )
    modes: str = _row("", "LIST", "training, inference or both (default)", name="mode")
    variants: str = _row(
        "",
        "LIST",
        "none (default), all, or names such as ddp and dynamic+checkpointing",
        name="variant",
    )
    ranks: int = _row(2, "N", "processes of a distributed variant (default 2)", values.count)
    model_list: str = _row("", "FILE", "a list of models in place of the suite's", name="models")
    device: str = _row("auto", "DEVICE", "default: the accelerator, else cpu")
    reference_device: str = _row("auto", "DEVICE", "where float64 runs; default: the device")
    size: str = _row("auto", "SIZE", "auto (default), full, shallow or tiny")
    backend: str = _row("inductor", "NAME", "a torch.compile backend, or module:callable")
    imports: tuple[str, ...] = _row((), "MODULE", "import it first in each case", name="import")
    options: tuple[str, ...] = _row(
        (), "KEY=VALUE", "a setting of torch's, or a backend's option", values.pair, "option"
    )
    attention: str = _row("", "NAME", "transformers' attention implementation: eager, sdpa, ...")
    batch_size: int = _row(0, "N", "samples in a batch; default: the suite's", values.count)
    pretrained: bool = _row(False, "", "load published weights in place of random ones")
    torchbench: str = _row("", "DIR", "the checkout of TorchBench for that suite")
    seed: int = _row(0, "N", "the seed of weights and inputs (default 0)", values.seed)
    tolerance: float = _row(1.0, "FACTOR", "multiplies every bound (default 1)", values.positive)
    min_compiled: float = _row(
        0.5, "SHARE", "of the arithmetic, from 0 to 1 (default 0.5)", values.share
    )
    end_to_end_only: bool = _row(False, "", "leave out the checks of the graphs and the kernels")

    rules: tuple[str, ...] = _row((), "FILE", "rules that mark cases flaky, failing or skipped")
    no_default_rules: bool = _row(False, "", "drop the suite's own rules")
    expected: Path | None = _row(None, "PATH", "a baseline CSV file, or a folder of them", Path)
    strict: bool = _row(False, "", "a case that was expected to fail is red if it passes")
    shard: str = _row("", "I/N", "run one of N balanced parts of the selected cases")
    durations: Path | None = _row(None, "FILE", "the durations that balance shards", Path)
    repeat: int | None = _row(None, "N", "run each case N times, without reruns", values.count)
    resume: bool = _row(False, "", "run only the cases that --e2e-json has no result for")

    timeout: float = _row(1800.0, "SECONDS", "for one attempt (default 1800)", values.positive)
    cases_per_card: int | None = _row(None, "N", "the most cases at once on a card", values.count)
    card_memory: int | None = _row(None, "SIZE", "the most to use of each card", values.memory)
    cache_dir: Path | None = _row(None, "DIR", "reuse compiled kernels across runs", Path)

    triage: bool = _row(False, "", "find the stage, module and kernel behind each failure")
    triage_budget: float = _row(600.0, "SECONDS", "for one triage (default 600)", values.positive)
    bisect: str = _row("", "STATUS", "exit as `git bisect run` expects; default fail_accuracy")

    json: Path | None = _row(None, "FILE", "write the results as JSON", Path)
    html: Path | None = _row(None, "FILE", "write the results as one web page", Path)
    csv: Path | None = _row(None, "DIR", "write the results as PyTorch's benchmark CSVs", Path)
    artifacts: Path = _row(Path("e2e-artifacts"), "DIR", "evidence (default e2e-artifacts)", Path)
    meta: tuple[str, ...] = _row((), "KEY=VALUE", "record it with the environment", values.pair)

    @property
    def labels(self) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in self.meta)
        return {key.strip(): value for key, _, value in pairs}


_PATH_METAVARS = ("FILE", "DIR", "PATH")
_WITHOUT_VALUE = {"e2e_bisect": {"nargs": "?", "const": "fail_accuracy"}}


def _table() -> Iterator[tuple[str, str, object, _Option]]:
    """For each option: its field, its ini name, its default and the rest of its row."""
    for setting in fields(Settings):
        option = setting.metadata["option"]
        yield setting.name, f"e2e_{option.name or setting.name}", setting.default, option


def _flag(ini_name: str) -> str:
    return "--" + ini_name.replace("_", "-")


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("e2e-accuracy", "accuracy of models under torch.compile")
    for _, name, default, option in _table():
        ini_help = f"the same as {_flag(name)}"
        if default is False:
            group.addoption(_flag(name), action="store_true", help=option.help)
            parser.addini(name, ini_help, type="bool")
        elif default == ():
            group.addoption(_flag(name), action="append", metavar=option.metavar, help=option.help)
            parser.addini(name, f"{ini_help}, one a line", type="linelist")
        else:
            alone: dict[str, Any] = _WITHOUT_VALUE.get(name, {})
            group.addoption(_flag(name), metavar=option.metavar, help=option.help, **alone)
            parser.addini(name, ini_help)


def asked_for(config: pytest.Config) -> bool:
    """Whether the run has a suite, a file for results, or another of our options typed in."""
    if hasattr(config, "workerinput"):
        return BRIEFING in config.workerinput
    if config.option.help or config.option.version:
        return False
    named = (_texts(config, config.option, f"e2e_{name}") for name in ("suite", "json", "html"))
    return any(named) or bool(typed_flags(config))


def typed_flags(config: pytest.Config) -> dict[str, str]:
    """By field, the options on the command line itself, as opposed to `addopts`."""
    typed = {str(arg).partition("=")[0] for arg in config.invocation_params.args}
    return {setting: _flag(name) for setting, name, _, _ in _table() if _flag(name) in typed}


def read_settings(config: pytest.Config) -> Settings:
    return Settings(**{row[0]: _value(config, config.option, *row[1:]) for row in _table()})


def read_leniently(config: pytest.Config, options: Namespace) -> Settings:
    """From options that pytest has yet to check. One with a bad value has its default."""
    found = {}
    for setting, name, default, option in _table():
        with suppress(InputError):
            found[setting] = _value(config, options, name, default, option)
    return Settings(**found)


def is_given(config: pytest.Config, setting: str) -> bool:
    names = (name for each, name, _, _ in _table() if each == setting)
    return any(_texts(config, config.option, name) for name in names)


def _value(
    config: pytest.Config, options: Namespace, name: str, default: object, option: _Option
) -> Any:
    if default is False:
        return getattr(options, name, False) or _ini(config, name)
    if parsed := [_parse(name, option, text) for text in _texts(config, options, name, option)]:
        return tuple(parsed) if default == () else parsed[0]
    return default


def _texts(
    config: pytest.Config, options: Namespace, name: str, option: _Option | None = None
) -> list[str]:
    """The command line replaces an ini setting, or adds to it where it can be repeated."""
    typed, from_ini = getattr(options, name, None), _ini(config, name)
    texts = [from_ini] if isinstance(from_ini, str) else from_ini
    if option:
        texts = [_beside_ini(config, text, option) for text in texts if text]
    if isinstance(typed, str):
        texts = [typed]
    elif typed:
        texts = [*texts, *typed]
    return list(dict.fromkeys(text.strip() for text in texts if text.strip()))


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(name)
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise InputError(f"the ini setting {name}: {error}") from error


def _beside_ini(config: pytest.Config, text: str, option: _Option) -> str:
    """A path in the ini file is relative to that file."""
    if config.inipath is None:
        return text
    path = config.inipath.parent / os.path.expanduser(text)
    is_suite_path = option.metavar == "SUITE" and ("/" in text or text.endswith(".py"))
    return str(path) if is_suite_path or option.metavar in _PATH_METAVARS else text


def _parse(name: str, option: _Option, text: str) -> object:
    # A shell leaves the "~" of "--option=~/file" alone.
    is_path = option.metavar in (*_PATH_METAVARS, "SUITE")
    try:
        return option.parse(os.path.expanduser(text) if is_path else text)
    except ValueError as error:
        raise InputError(f"{_flag(name)} should be {error}, not {text!r}") from error
