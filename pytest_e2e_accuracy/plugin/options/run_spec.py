"""From options and files to the cases of a run. Only the controller reads the files."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import pytest

from pytest_e2e_accuracy.case import KNOWN_DTYPES, MODES, SIZES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.plugin.options import node_ids
from pytest_e2e_accuracy.plugin.options.arguments import FOREIGN_DTYPE
from pytest_e2e_accuracy.plugin.options.table import Settings
from pytest_e2e_accuracy.result import Outcome, Result, Status
from pytest_e2e_accuracy.selection.durations import Durations, load_durations
from pytest_e2e_accuracy.selection.expectations import Expectations
from pytest_e2e_accuracy.selection.matrix import (
    choose,
    expand,
    parse_dtypes,
    parse_modes,
    parse_variant,
    parse_variants,
)
from pytest_e2e_accuracy.selection.shards import parse_shard
from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite
from pytest_e2e_accuracy.variants import NAME_PATTERN, NO_VARIANT

_CASE_SETTINGS = ({f.name for f in fields(Settings)} & {f.name for f in fields(Case)}) - {"suite"}
_FAILURES = [status.value for status in Status if status not in (Status.PASS, Status.SKIPPED)]


@dataclass(frozen=True)
class RunSpec:
    settings: Settings
    template: Case
    """What the cases have in common."""
    cases: dict[str, Case]
    """By id, before `-k`, `-m` and sharding."""
    id_arguments: tuple[str, ...]
    """The command line's arguments that name cases."""
    has_own_tests: bool
    """The command line also names tests of the user's."""
    expectations: Expectations
    durations: Durations
    shard: tuple[int, int] | None
    notices: tuple[str, ...]

    @property
    def requested(self) -> dict[str, Any]:
        """The settings that a result does not tell, since it records what they came to."""
        names = ("size", "reference_device", "repeat")
        return {name: getattr(self.settings, name) for name in names}

    def is_red(self, result: Result) -> bool:
        strictly_new = self.settings.strict and result.outcome is Outcome.NEWLY_PASSING
        return result.outcome is Outcome.FAILED or strictly_new


def make_spec(config: pytest.Config, settings: Settings) -> RunSpec:
    settings, notices = _with_foreign_dtype(config, settings)
    settings = replace(
        settings,
        size=choose("size", settings.size, SIZES),
        bisect=settings.bisect and choose("status", settings.bisect, _FAILURES),
    )
    if settings.ranks < 2:
        raise InputError("--e2e-ranks should be 2 or more: one rank reduces nothing")
    if settings.resume and not settings.json:
        raise InputError("--e2e-resume needs --e2e-json, the results file to go on with")

    added = [suite for suites in config.hook.pytest_e2e_suites(config=config) for suite in suites]
    suite = resolve_suite(settings.suite, added)
    if suite.source and (settings.batch_size or settings.pretrained or settings.attention):
        raise InputError(
            "--e2e-batch-size, --e2e-pretrained and --e2e-attention do not apply to .py files: "
            "there, build() decides"
        )
    models = model_names(suite, settings.model_list, notices.append)
    template = case_of(settings, suite=suite.name, builder=suite.builder, source=suite.source)
    dtypes = parse_dtypes(settings.dtypes) if settings.dtypes else [template.dtype]
    modes = parse_modes(settings.modes) if settings.modes else MODES
    variants = parse_variants(settings.variants or NO_VARIANT)

    given = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else []
    named = {}
    if given:
        found = (name for argument in given for name in re.findall(NAME_PATTERN, argument))
        mentioned = dict.fromkeys(map(parse_variant, found))
        nameable = expand(template, models, KNOWN_DTYPES, MODES, ["", *mentioned])
        named = node_ids.resolve(config, given, nameable)
    cases = [case for found in named.values() for case in found]
    cases = cases or expand(template, models, dtypes, modes, variants)
    expectations = Expectations.load(
        suite,
        rules=[Path(path) for path in settings.rules],
        baseline=settings.expected,
        default_rules=not settings.no_default_rules,
        backend=settings.backend,
    )
    durations = load_durations(settings.durations, notices.append)
    return RunSpec(
        settings=settings,
        template=template,
        cases={case.id: case for case in cases},
        id_arguments=tuple(named),
        has_own_tests=any(argument not in named for argument in given),
        expectations=expectations,
        durations=durations,
        shard=parse_shard(settings.shard) if settings.shard else None,
        notices=(*notices, *expectations.notices),
    )


def case_of(settings: Settings, **values: Any) -> Case:
    shared = {name: getattr(settings, name) for name in _CASE_SETTINGS}
    return Case(**{"model": "", **shared, **values})


def _with_foreign_dtype(config: pytest.Config, settings: Settings) -> tuple[Settings, list[str]]:
    """Another plugin's `--dtype` counts for us too, if we understand its value."""
    text = config.stash.get(FOREIGN_DTYPE, "")
    if not text or config.option.e2e_dtype:
        return settings, []
    try:
        parse_dtypes(text)
    except InputError:
        return settings, [f"--dtype={text} belongs to another plugin: ours is --e2e-dtype"]
    return replace(settings, dtypes=text), []
