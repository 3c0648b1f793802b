"""The findings as a bug report in Markdown, ready to paste."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.reports import environments, escape, phrases, text
from pytest_e2e_accuracy.result import Attempt, Triage

_FILES = ("kernel_source", "graph", "repro", "kernel_repro")
_LONGEST_LISTING = 250
_LONGEST_OUTPUT = 20


def bug_report(
    case: Case, attempt: Attempt, triage: Triage, output: str, environment: Mapping[str, Any]
) -> str:
    """`output` is the repro's. Files go by name alone, since they are to be attached."""
    paths = {name: Path(path) for name in _FILES if (path := getattr(triage, name))}
    names: dict[str, Any] = {name: path.name for name, path in paths.items()}
    facts = phrases.triage_facts(replace(triage, workaround=None, **names))
    title = f"{phrases.title(case)}: {attempt.status}" + f" ({triage.cause})" * bool(triage.cause)
    parts = [
        f"# {escape.markdown(title)}",
        _fenced(escape.lines(text.describe_attempt(case, attempt))),
        "## Findings",
        _bullets(facts),
    ]
    if triage.workaround:
        parts += ["## Workaround", _fenced(triage.workaround.splitlines(), "python")]
    parts.append("## To reproduce")
    if repro := paths.get("repro"):
        parts += [
            f"Run `python {repro.name}`, with `{repro.with_suffix('.pt').name}` beside it:",
            _fenced(escape.lines(output)[-_LONGEST_OUTPUT:]),
        ]
    parts += [
        "The whole case, with pytest-e2e-accuracy:",
        escape.code_block([case.reproduce_command()]),
    ]
    for name in ("repro", "graph", "kernel_source"):
        if path := paths.get(name):
            parts += _listing(path)
    described = environments.flatten({k: v for k, v in environment.items() if k != "packages"})
    parts += ["## Environment", _bullets(described.items())] if described else []
    return "\n\n".join(parts) + "\n"


def _listing(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8").splitlines()
    if len(lines) > _LONGEST_LISTING:
        return []
    block = _fenced(lines, "cpp" if path.suffix == ".cpp" else "python")
    return [f"<details><summary>{path.name}</summary>", block, "</details>"]


def _bullets(pairs: Iterable[tuple[str, str]]) -> str:
    return "\n".join(
        f"- {escape.markdown(name)}: {escape.markdown(value)}" for name, value in pairs
    )


def _fenced(lines: list[str], language: str = "") -> str:
    fence = "```"
    while any(fence in line for line in lines):
        fence += "`"
    return "\n".join([fence + language, *lines, fence])
