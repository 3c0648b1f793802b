"""Text files: read as editors and shells save them, and written whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_e2e_accuracy.errors import InputError

MAX_BYTES = 16 * 2**20
MAX_LINES = 200_000
MAX_LINE_LENGTH = 10_000

_LINE_END = re.compile(r"\r{0,2}\n|\r")
_STRAY_BYTE = re.compile("[\udc80-\udcff\ufffd]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")


@dataclass(frozen=True)
class SavedText:
    """A file's text, with what it takes to save it again in the same form."""

    text: str
    """Its lines end in a line feed, whatever the file has."""
    encoding: str = "utf-8"
    line_end: str = "\n"

    def encode(self) -> bytes:
        return self.text.replace("\n", self.line_end).encode(self.encoding, "surrogateescape")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with no byte order mark and with line feeds for line ends."""
    return read_saved(path, max_bytes).text


def read_saved(path: Path, max_bytes: int = MAX_BYTES) -> SavedText:
    data = _read_bytes(path, max_bytes)
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, "surrogateescape")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not text in {encoding}: {error.reason}") from None
    first_end = _LINE_END.search(text)
    # Old Windows tools end a file with Ctrl-Z.
    text = (_LINE_END.sub("\n", text) if "\r" in text else text).removesuffix("\x1a")
    if control := _CONTROL_CHARACTER.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise InputError(f"{path}:{line}: not a text file (it holds {control[0]!r})")
    return SavedText(text, encoding, first_end[0][-2:] if first_end else "\n")


def read_lines(path: Path, max_bytes: int = MAX_BYTES) -> list[str]:
    """The lines of a file in some language, such as TOML, for that language's own parser."""
    text = re.sub("[\u00a0\udca0]", " ", read_text(path, max_bytes))
    return split_lines(_STRAY_BYTE.sub("\ufffd", text), path)


def require_text(name: str) -> str:
    """A stray byte costs nothing in a comment or a title, but a name with one matches nothing."""
    if _STRAY_BYTE.search(name):
        raise InputError(f"{name!a} is not text in UTF-8 or UTF-16: save the file as UTF-8")
    return name


def split_lines(text: str, path: Path) -> list[str]:
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path}: longer than the limit of {MAX_LINES} lines")
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(
                f"{path}:{number}: longer than the limit of {MAX_LINE_LENGTH} characters"
            )
    return lines


def replace_file(path: Path, chunks: Iterable[str | bytes]) -> None:
    """Strings are written in UTF-8. If it fails, the old file stays as it was."""
    try:
        if path.exists() and not path.is_file():
            _write(path, chunks)  # A pipe or a device, such as /dev/stdout, must stay what it is.
            return
        target = Path(os.path.realpath(path))  # `resolve` raises on a loop of links.
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            _write(draft, chunks)
            with contextlib.suppress(OSError):  # There may be no old file, or no modes.
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot write {path}: {error.strerror or error}")


def _write(path: Path, chunks: Iterable[str | bytes]) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk.encode(errors="backslashreplace") if isinstance(chunk, str) else chunk)


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    data = bytearray()
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe has none, and is counted as it comes.
            while max(size, len(data)) <= max_bytes and (chunk := file.read(2**20)):
                data += chunk
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if max(size, len(data)) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes / 2**20:g} MiB")
    return bytes(data)
