"""Cases, attempts and results with only the fields that selection looks at."""

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.result import Attempt, Finding, Status, Verdict
from pytest_e2e_accuracy.selection.expectations import Expectation
from pytest_e2e_accuracy.selection.suites import Suite

SUITE = Suite("zoo", "zoo.builder")


def case(model="Net", **settings):
    return Case(**{"suite": "zoo", "model": model, "device": "cpu", **settings})


def attempt(status, *failing_keys, **fields):
    findings = tuple(Finding(key, "output", Verdict.FAIL) for key in failing_keys)
    return Attempt(Status(status), findings=findings, **fields)


def result(case, status, **fields):
    return Expectation().settle(case, [attempt(status, **fields)])
