"""The private folder of one run on one machine: its socket, caches and temporary files."""

from __future__ import annotations

import contextlib
import getpass
import hashlib
import os
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.system.locks import try_lock

SCRATCH_VARIABLE = "E2E_ACCURACY_SCRATCH"

_PREFIX = "e2e-accuracy-"
_LONGEST_SOCKET_PATH = 100
_ABANDONED_AFTER = 3600
_LEAST_SPACE = 64 * 2**20


class Scratch:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.shared_temp = root / "tmp"
        self.log = root / "supervisor.log"

    @classmethod
    def of_run(cls, run_id: str) -> Scratch:
        key = hashlib.sha256(f"{os.getuid()} {run_id}".encode()).hexdigest()[:16]
        return cls(Path(tempfile.gettempdir(), _PREFIX + key))

    def create(self) -> None:
        self.root.mkdir(mode=0o700, exist_ok=True)
        if not self._is_private():
            raise InputError(f"{self.root} is in the way: it is not a private folder of this user")
        self.shared_temp.mkdir(exist_ok=True)

    def remove(self) -> None:
        # Moved aside first: nothing more can be put in it, and its name is free for a successor.
        doomed = self.root.with_name(_PREFIX + secrets.token_hex(8))
        try:
            self.root.rename(doomed)
        except OSError:  # Such as on a full disk.
            doomed = self.root
        shutil.rmtree(doomed, ignore_errors=True)

    def try_lock(self) -> int | None:
        """A descriptor that marks the folder as a live supervisor's, unless it already is."""
        return try_lock(self.root)

    def remove_if_unused(self) -> None:
        with contextlib.suppress(OSError):
            if self._is_private() and (lock := self.try_lock()) is not None:
                self.remove()
                os.close(lock)

    def remove_abandoned_siblings(self) -> None:
        """Those of runs whose every process was killed at once, as CI runners do."""
        for folder in self.root.parent.glob(_PREFIX + "[0-9a-f]" * 16):
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER:
                    Scratch(folder).remove_if_unused()

    @contextlib.contextmanager
    def socket_address(self) -> Iterator[str]:
        """A name for the supervisor's socket that fits the kernel's limit under any TMPDIR."""
        path = self.root / "socket"
        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            fits = len(bytes(path)) <= _LONGEST_SOCKET_PATH
            yield str(path) if fits else f"/proc/self/fd/{descriptor}/{path.name}"
        finally:
            os.close(descriptor)

    def new_folder(self, purpose: str) -> Path:
        """For the supervisor. A successor's `remove_leftovers` takes it."""
        return Path(tempfile.mkdtemp(prefix=f"work-{purpose}-", dir=self.root))

    def remove_leftovers(self) -> None:
        for folder in (*self.root.glob("work-*"), *self.shared_temp.glob("tmp*")):
            shutil.rmtree(folder, ignore_errors=True)

    def is_nearly_full(self) -> bool:
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(self.root)
            return usage.free < min(_LEAST_SPACE, usage.total // 10)
        return False

    def client_folder(self, client: str) -> Path:
        """It goes when the client does."""
        return self.root / f"client-{client}"

    def _is_private(self) -> bool:
        status = self.root.lstat()
        mine = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
        return mine and not status.st_mode & 0o077


def cache_variables(folder: Path) -> dict[str, str]:
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


@contextlib.contextmanager
def private_temp(parent: Path) -> Iterator[Path]:
    """A TMPDIR for one child, so that what it leaves goes with it.

    Inductor keeps precompiled headers in a folder under TMPDIR: that one leads back to `parent`.
    """
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as name:
        headers = parent / f"torchinductor_{_user()}"
        headers.mkdir(exist_ok=True)
        Path(name, headers.name).symlink_to(headers)
        yield Path(name)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
