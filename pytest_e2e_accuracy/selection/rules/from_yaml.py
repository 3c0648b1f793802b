"""The suite YAML of PyTorch's benchmark scripts, read for the cases that it leaves out."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from pathlib import Path

import yaml

from pytest_e2e_accuracy.case import DTYPES, MODES
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.rules.rule import MAX_RULES_BYTES, Expect, Rule
from pytest_e2e_accuracy.selection.tables.table import Notify
from pytest_e2e_accuracy.textfile import read_lines, require_text

MAX_DEPTH = 20

Section = tuple[str, ...]
Where = dict[str, tuple[str, ...]]

_GROUPS = {(), ("skip",), ("skip", "device"), ("skip", "test"), ("skip", "freezing")}
_SKIPS: dict[Section, Where] = {
    ("skip", "all"): {},
    **{("skip", "test", mode): {"mode": (mode,)} for mode in MODES},
    ("skip", "export_not_supported"): {"variant": ("export", "aot_inductor")},
    ("only_inference",): {"mode": ("training",)},
    ("only_training",): {"mode": ("inference",)},
    ("only_fp32",): {"dtype": tuple(dtype for dtype in DTYPES if dtype != "float32")},
}
_NULL = "tag:yaml.org,2002:null"


def read_yaml_rules(path: Path, notify: Notify) -> list[Rule]:
    rules = []
    ignored = []
    for section, node in _sections(path, _compose(path), ()):
        name = ".".join(section)
        where = _cases_left_out(section)
        if section == ("tolerance",):
            notify("Tolerance buckets in a suite's YAML are ignored: one rule judges every model")
        elif where is None:
            ignored.append(name)
        elif models := tuple(_names(path, node)):
            place = f"{path}:{node.start_mark.line + 1}"
            reason = f"{name} in {path.name}"
            rules.append(Rule(Expect.SKIP, reason, {"model": models, **where}, place=place))
    if ignored:
        notify(f"{path}: sections that do not apply here: {', '.join(ignored)}")
    return rules


def _cases_left_out(section: Section) -> Where | None:
    match section:
        case ("skip", "device", "cpu_aarch64"):
            return {"device": ("cpu",)} if platform.machine() == "aarch64" else None
        case ("skip", "device", device):
            return {"device": (device,)}
        case ("skip", "freezing", device):
            return {"device": (device,), "variant": ("freezing",)}
    return _SKIPS.get(section)


def _compose(path: Path) -> yaml.Node:
    """The document as nodes, which know their lines and leave aliases unexpanded."""
    # YAML forbids the tabs that editors put in; a name never holds one.
    text = "\n".join(read_lines(path, MAX_RULES_BYTES)).expandtabs(4)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise InputError(f"{path}:{line}: nested deeper than the limit of {MAX_DEPTH}")
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: not YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not YAML: {error}") from None
    if root is None:
        raise InputError(f"{path}: empty, where sections such as 'skip:' were expected")
    return root


def _sections(path: Path, node: yaml.Node, section: Section) -> Iterator[tuple[Section, yaml.Node]]:
    if section not in _GROUPS:
        yield section, node
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _unexpected(path, key, "a section's name")
            inner = (*section, key.value.strip().casefold())
            # A repeated section counts too, where a YAML loader would keep only the last.
            if (inner, id(value)) not in seen:
                seen.add((inner, id(value)))
                yield from _sections(path, value, inner)
    elif node.tag != _NULL and node.value != []:
        raise _unexpected(path, node, "sections, such as 'skip:' with 'all:' under it")


def _names(path: Path, node: yaml.Node) -> Iterator[str]:
    """The names in a list and in the lists that it includes, each list taken once."""
    pending = [node]
    seen = set()
    while pending:
        node = pending.pop()
        if id(node) in seen or node.tag == _NULL:
            continue
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            pending += reversed(node.value)
        elif isinstance(node, yaml.ScalarNode) and len(node.value.split()) == 1:
            try:
                yield require_text(node.value.strip())
            except InputError as error:
                raise InputError(f"{path}:{node.start_mark.line + 1}: {error}") from None
        else:
            raise _unexpected(path, node, "a list of models, with '- ' before each name")


def _unexpected(path: Path, node: yaml.Node, expected: str) -> InputError:
    return InputError(f"{path}:{node.start_mark.line + 1}: expected {expected}")
