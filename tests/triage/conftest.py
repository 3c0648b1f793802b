import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch

from pytest_e2e_accuracy.isolation.client.machine import Machine
from pytest_e2e_accuracy.isolation.system.limits import Limits
from tests.triage.cases import case_of
from tests.triage.faults.backends import COUNTER

HERE = Path(__file__).parent
BUGS = HERE.parent / "compiler_bugs"
PINNED = re.search(r"torch==([\d.]+)", (HERE.parents[1] / "dev").read_text())[1]
BACKEND_OF_BUG = {
    "attn_softmax_axis": "inductor",
    "avgpool_ceil_grad": "inductor",
    "buffer_read_after_update_grad": "aot_eager",
    "crash_tiled_tail_store": "inductor",
    "func_grad_custom_backward": "aot_eager",
    "stale_buffer_copy": "inductor",
}
# So far above need that no result depends on how busy the machine is.
BUDGET = 3600


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """Runs a script as a user would. The runs share compiled kernels, which saves a cold start."""
    folder = tmp_path_factory.mktemp("elsewhere")
    variables = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}

    def run(*words):
        command = [sys.executable, *map(str, words)]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)

    return run


@pytest.fixture(scope="package")
def triage(tmp_path_factory):
    """Checks a case and triages its failure, in real child processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(COUNTER, str(tmp_path_factory.mktemp("counter") / "count"))
        machine = Machine.attach(uuid.uuid4().hex, Limits(), owner=True)

        def run(case, budget=BUDGET):
            folder = tmp_path_factory.mktemp("evidence")
            attempt = machine.run(case, timeout=BUDGET, evidence=folder / "attempt")
            assert attempt.status != "pass"
            found = machine.triage(case, attempt, budget=budget, evidence=folder)
            print((folder / "triage-log.txt").read_text(), found, sep="\n")
            return found

        yield run
        machine.close()


@pytest.fixture(scope="package")
def bug(python):
    """The case of a real bug, once plain torch is seen to have it."""
    done = python(
        HERE / "plain_torch.py", *(f"{BUGS / n}.py:{b}" for n, b in BACKEND_OF_BUG.items())
    )
    assert done.returncode == 0, done.stderr

    def run(name, mode):
        if name not in done.stdout.split():
            absent = f"plain torch {torch.__version__} gets {name} right"
            assert torch.__version__.split("+")[0] != PINNED, f"{absent}, but is pinned for its bug"
            pytest.skip(f"the bug is fixed: {absent}")
        return case_of(name, mode, BUGS, backend=BACKEND_OF_BUG[name])

    return run
