import json
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.client.machine import Machine
from pytest_e2e_accuracy.isolation.system.limits import Limits
from tests.isolation import fake_jobs


class Bench:
    """A real supervisor, fork server and children, which run the functions of `fake_jobs`."""

    def __init__(self, folder):
        self.folder = folder
        self.run_id = uuid.uuid4().hex
        self.machines = []
        self.threads = ThreadPoolExecutor(8)
        self.settings = {}

    def attach(self, owner=True, **limits):
        machine = Machine.attach(
            self.run_id, Limits(**limits), owner=owner, jobs=fake_jobs.__name__
        )
        self.machines.append(machine)
        return machine

    @property
    def machine(self):
        return self.machines[0] if self.machines else self.attach()

    def case(self, model="passes", **fields):
        return Case("fake", model, source=str(self.folder), **{**self.settings, **fields})

    def run(self, model, *, machine=None, timeout=60, large=False, **options):
        case = self.case(model, attention="large" if large else "")
        evidence = self.folder / "evidence" / model
        return (machine or self.machine).run(case, timeout=timeout, evidence=evidence, **options)

    def start(self, model, **options):
        """Run it in the background, and return once it is under way."""
        options.setdefault("machine", self.machine)
        before = len(self.pids(model))
        future = self.threads.submit(self.run, model, **options)
        fake_jobs.wait_until(lambda: len(self.pids(model)) > before or future.done())
        return future

    def go(self):
        (self.folder / "go").touch()

    def pids(self, model):
        return fake_jobs.pids_of(self.folder, model)

    @staticmethod
    def facts(attempt):
        return json.loads(attempt.message)

    @staticmethod
    def wait_until_gone(*pids):
        def is_gone(pid):
            try:
                return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        assert pids
        fake_jobs.wait_until(lambda: all(map(is_gone, pids)))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    # Longer than a socket's path may be.
    temp = tmp_path / ("long" * 30)
    temp.mkdir()
    monkeypatch.setenv("TMPDIR", str(temp))
    monkeypatch.setattr(tempfile, "tempdir", str(temp))
    bench = Bench(tmp_path)
    yield bench
    for machine in bench.machines:
        machine.close()
    bench.threads.shutdown()
    fake_jobs.wait_until(lambda: not any(temp.iterdir()))
