"""Makes a check on the CPU take turns and park its weights, as it does on a shared card."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.attempt import Given, check_case
from pytest_e2e_accuracy.checker.hardware import allocator
from pytest_e2e_accuracy.checker.model import shared_weights, tensors
from pytest_e2e_accuracy.suites.workload import Workload
from pytest_e2e_accuracy.supervision import Grant, Holding, Supervision


@dataclass
class SharingSupervision(Supervision):
    may_park: bool = True
    largest: int = 2**40
    grant: Grant | None = None
    grants: list = field(default_factory=list)
    remedies: list = field(default_factory=list)

    def offer(self, remedy):
        self.remedies.append(remedy)

    def reserve(self, wanted, least, holding):
        self.grant = Grant(min(wanted, self.largest), is_last=wanted >= self.largest)
        self.grants.append(self.grant.size)
        return self.grant

    def release(self, holding):
        self.grant = None


@contextmanager
def as_on_a_card():
    nothing_held = mock.Mock(
        overhead=0, **{"holding.return_value": Holding(), "peak.return_value": 0}
    )
    with (
        mock.patch.object(allocator, "allocator_of", return_value=nothing_held),
        mock.patch.object(shared_weights, "CPU", None),
        mock.patch.object(tensors, "_LARGE", 64),
    ):
        yield


def check_on(supervision, module, *inputs, backend="aot_eager", **settings):
    case = Case("suite", "model", device="cpu", **settings)
    with as_on_a_card():
        return check_case(case, supervision, Given(Workload(module, inputs), backend))
