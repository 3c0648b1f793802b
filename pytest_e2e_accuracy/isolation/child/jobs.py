"""What the fork server and its children do with torch. Others know it only by name."""

from __future__ import annotations

import importlib
import os
import pkgutil
from typing import Any

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.attempt import check_case
from pytest_e2e_accuracy.checker.hardware import checkup
from pytest_e2e_accuracy.checker.hardware import probe as probing
from pytest_e2e_accuracy.isolation.child.card_questions import asked_elsewhere
from pytest_e2e_accuracy.isolation.child.life import SharedSupervision
from pytest_e2e_accuracy.isolation.child.loaded_code import loaded_code
from pytest_e2e_accuracy.result import Attempt
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat import configs, warm_up

Data = dict[str, Any]


@asked_elsewhere()
def preload(builder: str) -> None:
    # Threads do not survive a fork, and OpenMP would wait for them for ever.
    torch.set_num_threads(1)
    configs.set_compile_threads(1)
    warm_up.import_compiler()
    torch.compiler.list_backends()  # It imports them.
    if builder and hasattr(module := importlib.import_module(builder), "warm_up"):
        module.warm_up()


@asked_elsewhere()
def preload_for_inductor(on_cpu: bool) -> None:
    if on_cpu:
        warm_up.probe_instruction_sets()
        warm_up.precompile_header()
    else:
        warm_up.fingerprint_libraries()


def probe(supervision: Supervision, case: Data) -> Data:
    return probing.probe(Case.from_json(case))


def touch_card(supervision: Supervision, case: Data) -> None:
    probing.touch_card(Case.from_json(case), supervision.card)


def try_toolchain(supervision: Supervision, case: Data) -> str | None:
    return probing.fault_of_the_toolchain(Case.from_json(case), supervision.card)


def examine(supervision: Supervision, case: Data) -> list[checkup.Item]:
    return checkup.examine(Case.from_json(case))


def check(supervision: SharedSupervision, case: Data) -> Data:
    settings = [*os.environ, *case["options"]]
    if not any("compile_threads" in setting.lower() for setting in settings):
        warm_up.follow_cores(supervision.cores)
    return {**check_case(Case.from_json(case), supervision).to_json(), "code": loaded_code()}


def triage(supervision: Supervision, case: Data, attempt: Data, budget: float) -> Data:
    # By name, since triage is built on this package.
    hunt = pkgutil.resolve_name("pytest_e2e_accuracy.triage.hunt:hunt")
    return dict(
        hunt(Case.from_json(case), Attempt.from_json(attempt), supervision, budget).to_json()
    )
