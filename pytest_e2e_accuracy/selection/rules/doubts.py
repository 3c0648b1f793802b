"""Rules that are well formed, but look as if a slip keeps them from ever matching."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pytest_e2e_accuracy.errors import did_you_mean
from pytest_e2e_accuracy.selection.lists import KnownNames
from pytest_e2e_accuracy.selection.rules.rule import Rule, parse_version
from pytest_e2e_accuracy.selection.suites import Suite, known_names, shipped_suites
from pytest_e2e_accuracy.variants import NO_BACKEND

_USUAL_BACKENDS = ("inductor", "eager", "aot_eager", NO_BACKEND)
_USUAL_DEVICES = ("cpu", "cuda", "xpu", "mps", "hpu", "npu", "mtia", "xla")


def about_names(rules: Sequence[Rule], suite: Suite) -> Iterator[str]:
    """An unknown name may be a hub id or another suite's, so only a near miss is worth a word."""
    if rules:
        suites = [suite.name, *(other.name for other in shipped_suites())]
        yield from _near_misses(rules, "suite", suites, 0.9)
        own = [rule for rule in rules if rule.selects("suite", [suite.name])]
        yield from _near_misses(own, "model", known_names(suite), 0.9)


def about_machine(
    rules: Sequence[Rule], device: str, backend: str, versions: Mapping[str, str]
) -> Iterator[str]:
    """`versions` has each installed library under its canonical name."""
    yield from _near_misses(rules, "backend", [backend, *_USUAL_BACKENDS], 0.8)
    devices = dict.fromkeys([*_USUAL_DEVICES, device.partition(":")[0]])
    for rule in rules:
        for name in rule.where.get("device", ()):
            if "*" not in name and name.casefold().partition(":")[0] not in devices:
                yield f"{rule.place}: the device {name!r} is none of {', '.join(devices)}"
        for library in rule.versions:
            if library not in versions:
                hint = did_you_mean(library, versions, 0.8)
                yield f"{rule.place}: never applies here, since {library} is not installed{hint}"
            elif not parse_version(versions[library]):
                yield (
                    f"{rule.place}: never applies here, since no range can hold "
                    f"{library}'s version {versions[library]!r}"
                )


def _near_misses(
    rules: Iterable[Rule], selector: str, names: Iterable[str], cutoff: float
) -> Iterator[str]:
    known = KnownNames(names)
    for rule in rules:
        for name in rule.where.get(selector, ()):
            is_unknown = "*" not in name and name not in known
            if is_unknown and (hint := did_you_mean(name, known.names, cutoff)):
                yield f"{rule.place}: there is no {selector} {name!r}{hint}"
