"""Digests of the code that an attempt ran, which `--e2e-resume` holds against today's."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.result import Attempt, Status

MODEL, DATA = "<the model>", "<the data beside the model>"
_UNSTEADY = "changed during the run"
_SOURCES = (".py", ".jinja", ".toml", ".c", ".cc", ".cpp", ".cu")
_LIBRARIES = (".so", ".dylib")
_SETTINGS = (".json", ".yaml", ".yml")
_DATA = (*_SETTINGS, ".pt", ".pth", ".safetensors", ".npy", ".npz", ".bin", ".ckpt")
_HEAD = 2**18  # A library or weights may be gigabytes. This holds the linker's build id.


class Fingerprints:
    """A key is a module's name, or its path from the model's folder, so a checkout may move."""

    def __init__(self, folder: Path) -> None:
        """`folder` is the one that pytest was started in."""
        self._folder = folder
        self._since = time.time()
        self._digests: dict[tuple[str, Path], str] = {}

    def of(self, case: Case, attempt: Attempt) -> dict[str, str]:
        """`attempt.code` is as its process sent it: the file of each module."""
        if not attempt.code and attempt.status is Status.PASS:
            return {}  # What it rests on is not known.
        # Users edit their own files while a night goes on.
        self._digests = {at: d for at, d in self._digests.items() if _is_installed(at[1])}
        named = ("torch", case.builder, case.backend, *case.imports)
        keys = {MODEL, DATA, *(name.partition(":")[0].partition(".")[0] for name in named)}
        model = self._locate(MODEL, case)
        roots = {name: _root(file) for name, file in attempt.code.items()}
        for name, path in roots.items():
            # What one package brings along, as setuptools does, is part of it.
            if path != model and {*path.parents}.isdisjoint(roots.values()):
                keys.add(name if self._locate(name, case) == path else _place(path, case))
        paths = {key: self._locate(key, case) for key in sorted(keys)}
        return {key: self._digest(key, path) for key, path in paths.items() if path}

    def changed(self, case: Case, recorded: Mapping[str, str]) -> Iterator[str]:
        """The keys whose code is other than it was, or gone."""
        for key, digest in recorded.items():
            path = self._locate(key, case)
            if not path or digest == _UNSTEADY or digest != self._digest(key, path):
                yield key

    def _locate(self, key: str, case: Case) -> Path | None:
        """The file or the package's folder, found as a case's process would, without importing."""
        home = _home(case)
        if key in (MODEL, DATA) and not case.source:
            return None
        if key == DATA:
            return home if any(_data_files(home)) else None
        if key == MODEL:
            return _root(home / f"{case.model}.py" if os.path.isdir(case.source) else case.source)
        if "/" in key:
            return _root(home / key)
        first, *inner = key.split(".")
        spec = _find(first, [str(self._folder), str(home)])
        for name in inner:  # In a folder without __init__.py.
            spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
        return _root(spec.origin) if spec and spec.origin and spec.has_location else None

    def _digest(self, key: str, path: Path) -> str:
        if (key, path) not in self._digests:
            files = _data_files(path) if key == DATA else _code_files(path)
            self._digests[key, path] = self._read(path, files)
        return self._digests[key, path]

    def _read(self, root: Path, files: Iterator[str]) -> str:
        digest = hashlib.sha256()
        for path in files:
            with suppress(OSError), open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if self._since < status.st_ctime <= time.time():
                    return _UNSTEADY
                digest.update(os.fsencode(f"{path.removeprefix(str(root))} {status.st_size}\n"))
                digest.update(file.read(-1 if path.endswith((*_SOURCES, *_SETTINGS)) else _HEAD))
        return digest.hexdigest()[:16]


def _find(name: str, more_folders: list[str]) -> ModuleSpec | None:
    found = None
    with suppress(ImportError, ValueError):
        found = importlib.util.find_spec(name)
    return found if found and found.origin else PathFinder.find_spec(name, more_folders) or found


def _root(file: str | Path) -> Path:
    path = Path(file)
    return Path(os.path.realpath(path.parent if path.name.startswith("__init__.") else path))


def _home(case: Case) -> Path:
    source = Path(case.source).resolve()
    return source if source.is_dir() else source.parent


def _place(path: Path, case: Case) -> str:
    moves_with_the_model = case.source and not _is_installed(path)
    return f"./{os.path.relpath(path, _home(case))}" if moves_with_the_model else str(path)


def _data_files(folder: Path) -> Iterator[str]:
    """Without results files, which may lie there too."""
    for path in sorted(folder.glob("*")):
        if path.suffix in _DATA and path.is_file():
            with suppress(OSError), path.open("rb") as file:
                if not file.read(16).startswith(b'{"format": '):
                    yield str(path)


def _code_files(root: Path) -> Iterator[str]:
    if not root.is_dir():
        yield str(root)
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(name for name in inner if name[0] != "." and name != "__pycache__")
        wanted = (name for name in sorted(names) if name.endswith((*_SOURCES, *_LIBRARIES)))
        yield from (os.path.join(folder, name) for name in wanted)


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
