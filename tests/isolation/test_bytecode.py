import subprocess
import sys

import pytest

PROGRAM = """
import os, pathlib
from pytest_e2e_accuracy.isolation.child.bytecode import compile_in_parallel
helpers = compile_in_parallel(pathlib.Path("cache").absolute(), cores=3)
for pid in helpers:
    os.waitpid(pid, 0)
print(len(helpers))
"""


@pytest.mark.parametrize(("flags", "helpers"), [(["-B"], 2), ([], 0)])
def test_torchs_source_is_compiled_aside_only_where_python_would_not_keep_it(
    tmp_path, monkeypatch, flags, helpers
):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (tmp_path / "torch" / "_inductor").mkdir(parents=True)
    for name in ("__init__.py", "_inductor/compile_fx.py"):
        (tmp_path / "torch" / name).touch()
    printed = subprocess.check_output([sys.executable, *flags, "-c", PROGRAM], cwd=tmp_path)
    assert int(printed) == helpers
    assert bool(list(tmp_path.glob("cache/**/compile_fx.*.pyc"))) == bool(helpers)
    assert not list(tmp_path.glob("torch/**/*.pyc"))
