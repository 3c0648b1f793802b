"""Chooses the models of `huggingface_quick` from what each was measured to reach.

python -m benchmarks.quick_suite [DEVICE=FOLDER ...]

Each folder, which `record.py` has filled, adds to what is stored for that device. Listed models
stay, since users select their cases by id.
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from functools import cache
from pathlib import Path

from pytest_e2e_accuracy.case import MODES, Case
from pytest_e2e_accuracy.selection.durations import load_durations
from pytest_e2e_accuracy.shipped import SHIPPED
from pytest_e2e_accuracy.suites import huggingface

COVERAGE = Path(__file__).with_name("coverage.json")
LIST = SHIPPED / "huggingface_quick.txt"
MOST_MODELS = 15
SHARE_OF_OPERATORS = 0.9

Coverage = dict[str, set[str]]
"""By `device kind name`, the models that reach it."""


def load() -> Coverage:
    return {item: set(models.split()) for item, models in json.loads(COVERAGE.read_text()).items()}


def shares(coverage: Coverage, models: set[str]) -> dict[tuple[str, ...], tuple[int, int]]:
    """By device and kind: how many these models reach, and how many all do."""
    reached = defaultdict(list)
    for item, by in coverage.items():
        reached[tuple(item.split()[:2])].append(bool(by & models))
    return {group: (sum(found), len(found)) for group, found in sorted(reached.items())}


def is_enough(coverage: Coverage, models: set[str]) -> bool:
    return all(
        reached >= total * (SHARE_OF_OPERATORS if kind == "operator" else 1)
        for (_, kind), (reached, total) in shares(coverage, models).items()
    )


def choose(coverage: Coverage, listed: set[str]) -> list[str]:
    """A short list takes as long as its longest case, so the slow models are let in last."""
    durations = load_durations()
    seconds = {
        model: max(durations.estimate(Case("huggingface", model, "bfloat16", m)) for m in MODES)
        for model in sorted(set().union(*coverage.values()))
    }
    quickest_first = sorted(seconds, key=seconds.__getitem__)
    for count in range(MOST_MODELS, len(seconds) + 1):
        chosen = _greedy(coverage, sorted(quickest_first[:count], key=_weights), listed)
        if is_enough(coverage, chosen):
            return sorted(chosen)
    raise SystemExit(f"no {MOST_MODELS} models reach enough")


@cache
def _weights(model: str) -> int:
    return huggingface.footprint(Case("huggingface", model, device="cuda", size="full")).parameters


def _greedy(coverage: Coverage, candidates: list[str], listed: set[str]) -> set[str]:
    """Of two that add as much, the earlier is taken. One that has become needless is dropped."""

    def gain(model: str) -> tuple[int, int]:
        new = [item for item, by in coverage.items() if model in by and by.isdisjoint(chosen)]
        return sum(" pattern " in item for item in new), len(new)

    chosen = set(listed)
    while len(chosen) < MOST_MODELS and any(gain(best := max(candidates, key=gain))):
        chosen.add(best)
    for model in filter((chosen - listed).__contains__, reversed(candidates)):
        if shares(coverage, chosen - {model}) == shares(coverage, chosen):
            chosen.remove(model)
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folders", nargs="*")
    coverage = load() if COVERAGE.exists() else {}
    for device, _, folder in (each.partition("=") for each in parser.parse_args().folders):
        for file in Path(folder).glob("*.tsv"):
            for model, kind, name in map(str.split, file.read_text().splitlines()):
                coverage.setdefault(f"{device} {kind} {name}", set()).add(model)
    stored = {item: " ".join(sorted(by)) for item, by in sorted(coverage.items())}
    COVERAGE.write_text(json.dumps(stored, indent=0) + "\n")
    chosen = choose(coverage, set(LIST.read_text().split()))
    LIST.write_text("".join(f"{model}\n" for model in chosen))
    for (device, kind), (reached, total) in shares(coverage, set(LIST.read_text().split())).items():
        print(f"{device}: {reached} of {total} {kind}s")


if __name__ == "__main__":
    main()
