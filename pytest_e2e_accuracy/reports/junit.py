"""junit XML with exactly one test case for each case, whatever the reruns and workers."""

from __future__ import annotations

import re
import xml.etree.ElementTree as ET
from collections.abc import Callable, Iterable
from pathlib import Path

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports import escape, phrases, places
from pytest_e2e_accuracy.reports.text import describe
from pytest_e2e_accuracy.result import Outcome, Result, RunResults
from pytest_e2e_accuracy.textfile import replace_file

_MESSAGE_LENGTH = 500  # Viewers cut it about here.
_ESCAPED_BY_SOME_PYTEST = re.compile(r"[^\t\n\r -~\x80-\ud7ff\ue000-\ufffd]")


def write_junit(
    path: Path,
    run: RunResults,
    *,
    red: Callable[[Result], bool],
    merge_into_existing: bool,
    properties: bool = True,
) -> None:
    """With `merge_into_existing`, the user's own tests in pytest's file at `path` are kept.

    Only a file without `properties` is valid under the junit-10 schema.
    """
    ours = [_finished(result, red(result), properties) for result in run.results]
    ours += [_lost(*phrases.split_id(case_id)) for case_id in run.lost]
    ours += [_lost("lost_shards", shard) for shard in run.lost_shards]
    ours.sort(key=lambda element: (element.attrib["classname"], element.attrib["name"]))

    if merge_into_existing and path.is_file():
        suite = _without_our_cases(path, [*run.selected, *(r.case.id for r in run.results)])
    else:
        seconds = sum(float(element.attrib["time"]) for element in ours)
        suite = ET.Element("testsuite", name="e2e-accuracy", time=f"{seconds:.3f}")
        if run.started:
            suite.set("timestamp", escape.one_line(run.started))
    suite.extend(ours)
    suite.set("tests", str(len(suite.findall("testcase"))))
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase[{tag}]"))))

    root = ET.Element("testsuites")
    root.append(suite)
    ET.indent(root)
    declaration = '<?xml version="1.0" encoding="utf-8"?>\n'
    replace_file(path, [declaration, ET.tostring(root, encoding="unicode"), "\n"])


def _without_our_cases(path: Path, case_ids: Iterable[str]) -> ET.Element:
    try:
        suite = next(ET.parse(path).iter("testsuite"), None)
    except (ET.ParseError, OSError) as error:
        raise InputError(f"cannot add the cases to {path}: {error}") from error
    if suite is None:
        raise InputError(f"cannot add the cases to {path}: it has no <testsuite>")
    ours = {_address(case_id) for case_id in case_ids}
    suite[:] = [e for e in suite if e.tag != "testcase" or not _is_ours(e, ours)]
    return suite


def _is_ours(element: ET.Element, addresses: set[str]) -> bool:
    if not element.get("name"):
        return element.find("failure") is None and element.find("error") is None
    parts = _address(f"{element.get('classname', '')}::{element.get('name')}").split(".")
    # --junit-prefix puts more parts in front.
    return any(".".join(parts[start:]) in addresses for start in range(len(parts)))


def _address(node_id: str) -> str:
    """A node id without the differences that pytest's classname and name bring in."""
    escaped = _ESCAPED_BY_SOME_PYTEST.sub(lambda match: f"#x{ord(match[0]):02X}", node_id)
    return escaped.replace(".py::", "::").replace("::", ".").replace("/", ".")


def _test_case(category: str, model: str, seconds: float) -> ET.Element:
    names = {"classname": escape.one_line(category), "name": escape.one_line(model)}
    return ET.Element("testcase", names, time=f"{seconds:.3f}")


def _lost(category: str, name: str) -> ET.Element:
    element = _test_case(category, name, 0)
    message = "lost: selected, and never finished"
    # GitLab shows an element's text, and not its message.
    _verdict(element, "error", "lost", message).text = message
    return element


def _finished(result: Result, red: bool, with_properties: bool) -> ET.Element:
    seconds = sum(attempt.seconds for attempt in result.attempts)
    element = _test_case(result.case.category, result.case.model, seconds)
    if with_properties:
        properties = ET.SubElement(element, "properties")
        for name, value in properties_of(result):
            ET.SubElement(properties, "property", name=name, value=escape.one_line(value))

    if red:
        kind = result.status if result.outcome is Outcome.FAILED else result.outcome
        body = _verdict(element, "failure", kind, _failure_message(result))
    elif result.outcome is Outcome.SKIPPED:
        body = _verdict(element, "skipped", "pytest.skip", result.reason or result.decisive.message)
    elif result.outcome is Outcome.EXPECTED_FAILURE:
        body = _verdict(element, "skipped", "pytest.xfail", result.reason)
    else:
        body = ET.SubElement(element, "system-out")
    body.text = describe(result)
    return element


def _verdict(parent: ET.Element, tag: str, kind: str, message: str) -> ET.Element:
    message = escape.shorten(escape.one_line(message), _MESSAGE_LENGTH)
    return ET.SubElement(parent, tag, type=str(kind), message=message)


def _failure_message(result: Result) -> str:
    if result.outcome is Outcome.NEWLY_PASSING:
        return f"newly passing, and expected to fail: {result.reason}"
    attempt, label = result.decisive, str(result.status)
    if result.outcome is Outcome.FLAKY and (failed := phrases.failed_attempts(result)):
        attempt = failed[0][1]
        label = f"flaky, {attempt.status}"
    if failures := attempt.failures:
        keys = phrases.count(len(attempt.findings), "key")
        text = f"{phrases.worst(failures[0])}: {label}, worst of {len(failures)} failing in {keys}"
        return "; ".join(filter(None, (text, places.in_brief(attempt.places))))
    return f"{label}: {phrases.cause(attempt)}"


def properties_of(result: Result) -> list[tuple[str, str]]:
    """A key is always a property's value: names are few and fixed."""
    attempt = result.decisive
    pairs = [("status", str(result.status)), ("outcome", str(result.outcome))]
    pairs.append(("variant", phrases.variant_name(result.case)))
    pairs += phrases.settings_of(result).items()
    pairs.append(("attempts", str(len(result.attempts))))
    pairs += [("failing_key", key) for key in result.failing_keys]
    pairs += [("place", places.in_full(place)) for place in result.places]
    if result.outcome is Outcome.FLAKY:
        pairs.append(("flaky", "true"))
        pairs += [("flaky_key", key) for key in phrases.failed_attempt_keys(result)]
        pairs += [("flaky_place", places.in_full(p)) for p in phrases.failed_attempt_places(result)]
    pairs += [("unchecked_key", key) for key in attempt.unchecked_keys]
    pairs += [("second_look_key", key) for key in phrases.second_look_keys(attempt)]
    if result.triage:
        found = result.triage.to_json()
        names = ("cause", "stage", "module", "kernel", "repro")
        pairs += [(f"triage_{name}", found[name]) for name in names if found[name] is not None]
    return pairs
