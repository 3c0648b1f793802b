from typing import NamedTuple

import pytest

from pytest_e2e_accuracy.cli import main
from pytest_e2e_accuracy.reports.json_file import write_run


class Exit(NamedTuple):
    code: int
    out: str
    err: str

    def rows(self, title):
        """The lines of the section whose title starts so, with single spaces."""
        sections = [text.splitlines() for text in self.out.split("\n\n")]
        found = [lines[1:] for lines in sections if lines[0].startswith(title)]
        return [" ".join(line.split()) for lines in found[:1] for line in lines]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `e2e-accuracy` in an empty folder, after saving each keyword's run as NAME.json."""
    monkeypatch.chdir(tmp_path)

    def run(line, **runs):
        for name, saved in runs.items():
            write_run(tmp_path / f"{name}.json", saved)
        return Exit(main(line.split()), *capsys.readouterr())

    return run
