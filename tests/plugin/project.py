"""A user's folder with tiny models, and real pytest runs in it."""

import json
import os
import subprocess
import sys
import sysconfig
import textwrap
import time
import xml.etree.ElementTree as ET
from pathlib import Path

import psutil
import pytest

QUICK = ("--e2e-suite=models", "--e2e-backend=aot_eager", "--e2e-device=cpu")
TRAINING = (*QUICK, "--e2e-mode=training")
QUICKEST = ("--e2e-suite=models", "--e2e-backend=eager", "--e2e-device=cpu", "--e2e-mode=inference")
OUTPUTS = ("--e2e-json=out.json", "--junitxml=out.xml")

_MODEL = """\
import os
import signal
import time
from pathlib import Path

import torch


class Model(torch.nn.Module):
    def __init__(self, wrong):
        super().__init__()
        self.first, self.second = torch.nn.Linear(7, 7), torch.nn.Linear(7, 5)
        self.wrong = wrong

    def forward(self, x):
        hidden = self.first(x)
        if self.wrong and torch.compiler.is_compiling():
            hidden = 2 * hidden - hidden.detach()  # The same values, and twice the gradient.
        return self.second(hidden.tanh())


def build():
    log = Path({log!r})
    with log.open("a") as file:
        print(os.getcwd(), file=file)
    attempt = len(log.read_text().splitlines())
    wrong = False
{body}
    return Model(wrong), (torch.randn(3, 7),)
"""
GOOD = ""
WRONG = "wrong = True"
WRONG_AT_FIRST = "wrong = attempt == 1"
WRONG_KEYS = {"first.weight.grad", "first.bias.grad", "input.0.grad"}
BROKEN = "raise ValueError('no such weights')"


class Project:
    def __init__(self, path, **models):
        """Each model is given as the statements that its `build()` runs first."""
        self.path = Path(path)
        for folder in ("models", "builds"):
            (self.path / folder).mkdir(exist_ok=True)
        for name, body in models.items():
            log = str(self.path / "builds" / name)
            source = _MODEL.format(log=log, body=textwrap.indent(textwrap.dedent(body), "    "))
            self.write(f"models/{name}.py", source)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def builds(self, model):
        """The working folder of each process that has built the model."""
        log = self.path / "builds" / model
        return log.read_text().splitlines() if log.exists() else []

    def start(self, *args, env=None, under=()):
        """`under` is a command that runs pytest's."""
        return subprocess.Popen(
            [*under, sys.executable, Path(sysconfig.get_path("scripts"), "pytest"), *args],
            cwd=self.path,
            env={**clean_environ(), "COLUMNS": "200", **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *args, stdin="", **options):
        return finish(self.start(*args, **options), stdin)

    def json(self, name="out.json"):
        return json.loads((self.path / name).read_text())

    def cases(self, name="out.json"):
        """By model."""
        return {case["model"]: case for case in self.json(name)["cases"]}

    def junit(self):
        """Each test case's name, with the tag of its verdict."""
        return sorted(
            (element.get("name"), next((e.tag for e in element if e.tag in _VERDICTS), "passed"))
            for element in ET.parse(self.path / "out.xml").iter("testcase")
        )


_VERDICTS = ("failure", "error", "skipped")


def clean_environ():
    """Without what our own pytest run has set."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("PYTEST_") or name == "PYTEST_ADDOPTS"
    }


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def finish(process, stdin=""):
    start = time.monotonic()
    with process:
        try:
            out, err = process.communicate(stdin, timeout=900)
        finally:
            process.kill()
    print(out, err, sep="\n")
    seconds = time.monotonic() - start
    return pytest.RunResult(process.returncode, out.splitlines(), err.splitlines(), seconds)


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
