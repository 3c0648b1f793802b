"""Whether the parts of a merge were held to one standard."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import combinations

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports import phrases
from pytest_e2e_accuracy.result import Result, RunResults, Status

_CASE_SETTINGS = (
    *("tolerance", "min_compiled", "end_to_end_only", "backend", "attention"),
    *("batch_size", "pretrained", "ranks"),
)


def check_agreement(runs: Mapping[str, RunResults]) -> None:
    """Shards of one split must agree, and so must parts of one category. Other runs need not."""
    values: dict[tuple[Hashable, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name, run in runs.items():
        split = [(run.shard[1], frozenset(run.all_shards))] if run.shard and run.all_shards else []
        for result in run.results:
            if result.status is Status.SKIPPED or result.case.is_from_fixture:
                continue
            for setting, value in _settings(result, run).items():
                for whole in (result.case.category, *split):
                    values[whole, setting][name].add(value)
    for (_, setting), of_file in values.items():
        for (one, own), (other, others) in combinations(of_file.items(), 2):
            if own.isdisjoint(others):
                raise InputError(
                    f"{one} and {other} are not parts of one run: {setting} is {min(own)} in the "
                    f"first, and {min(others)} in the second. Run one of them again"
                )


def _settings(result: Result, run: RunResults) -> dict[str, str]:
    case = result.case
    settings = {name: getattr(case, name) for name in _CASE_SETTINGS} | {
        "device": case.device.partition(":")[0],
        "seed": phrases.settings_of(result)["seed"],
        "options": " ".join(sorted(case.options)),
        "imports": " ".join(sorted(case.imports)),
    }
    # As asked for: under `auto`, each model has the size that fitted.
    requested = run.environment_of(case.id).get("requested")
    if isinstance(requested, dict):
        settings |= {name: requested.get(name) for name in ("size", "repeat")}
    return {name: "(default)" if v in ("", None) else str(v) for name, v in settings.items()}
