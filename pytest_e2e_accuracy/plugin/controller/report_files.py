"""Where reports go: whether each place can be written, and by this run alone."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.system.locks import try_lock
from pytest_e2e_accuracy.textfile import cannot_write


def junit_path(options: Namespace) -> Path | None:
    path = getattr(options, "xmlpath", None)
    return Path(os.path.expanduser(os.path.expandvars(path))).absolute() if path else None


def try_files(*paths: Path | None) -> list[Path]:
    files = [path for path in paths if path]
    if len({path.resolve() for path in files}) < len(files):
        raise InputError("--e2e-json, --e2e-html and --junitxml each need a file of their own")
    for path in files:
        _try_file(path)
    return files


def is_ordinary(path: Path) -> bool:
    """As opposed to a pipe or a device, such as /dev/stdout."""
    return path.is_file() or not path.exists()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    # Not the file itself, which is replaced when it is written.
    target = path.resolve()
    marker = target.with_name(f".{target.name}.lock")
    with ExitStack() as held:
        with suppress(OSError):  # A file system without locks is no reason to refuse a run.
            marker.parent.mkdir(parents=True, exist_ok=True)
            if (lock := try_lock(marker, create=True)) is None:
                raise InputError(f"cannot write {path}: another run is writing it")
            held.callback(os.close, lock)
            held.callback(marker.unlink, missing_ok=True)
        yield


def _try_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if is_ordinary(path):
        try_folder(path.resolve().parent, path)
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only")


def try_folder(folder: Path, shown: Path) -> None:
    """Write a byte where `folder` is or would be made, and leave nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        raise cannot_write(shown, error) from error
