"""Describes the software and hardware under a run, so that two runs can be compared."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
import subprocess
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from packaging.utils import canonicalize_name

from pytest_e2e_accuracy.checker.hardware.devices import properties_of
from pytest_e2e_accuracy.checker.hardware.toolchain import compiler_for
from pytest_e2e_accuracy.device_kinds import KINDS

# Results get published, so only variables known to steer compilers and devices are recorded.
_COMMON_VARIABLES = (
    r"(TORCHINDUCTOR|TORCHDYNAMO|TORCH_COMPILE|TRITON)_\w+"
    r"|PYTORCH_(\w+_)?ALLOC_CONF|TORCH_LOGS|CC|CXX"
)
# The cache folders are the run's own, and differ every time.
_WITHHELD_VARIABLES = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|KEY|URL|HOST|CACHE_DIR")


def describe(device: torch.device, cards: Collection[int]) -> dict[str, Any]:
    installed = _distributions()
    # Vendors ship Triton under names of their own, such as triton-xpu and pytorch-triton-rocm.
    tritons = (name for name in installed if re.fullmatch(r"(pytorch-)?triton(-\w+)?", name))
    triton = next((installed[name] for name in tritons if _holds(installed[name], "triton")), None)
    properties = properties_of(device, min(cards)) if cards else None
    cpu = _cpu_name()
    allowed = "|".join([_COMMON_VARIABLES, *(kind.variables for kind in KINDS.values())])
    return {
        "torch": {"version": str(torch.__version__), "commit": torch.version.git_version},
        "triton": _release(triton),
        "transformers": _release(installed.get("transformers")),
        "python": platform.python_version(),
        "packages": {name: installed[name].version for name in sorted(installed)},
        "device": str(device),
        "device_name": getattr(properties, "name", device.type) if cards else cpu,
        "cards": len(cards),
        "driver": _driver(device, properties),
        "os": _operating_system(),
        "kernel": platform.release(),
        "cpu": cpu,
        "cxx": _first_line(compiler_for("C++"), "--version"),
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if re.fullmatch(allowed, name) and not _WITHHELD_VARIABLES.search(name)
        },
    }


def versions(environment: dict[str, Any]) -> dict[str, str]:
    """The version of each library, as rules name them."""
    main = {name: environment[name]["version"] for name in ("torch", "triton", "transformers")}
    found = {name: version for name, version in main.items() if version}
    return {**environment["packages"], **found, "python": environment["python"]}


def _distributions() -> dict[str, metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions():
        if name := distribution.name:
            found.setdefault(canonicalize_name(name), distribution)
    return found


def _holds(distribution: metadata.Distribution, package: str) -> bool:
    listed = f"\n{package}/__init__.py," in f"\n{distribution.read_text('RECORD')}"
    return listed or package in (distribution.read_text("top_level.txt") or "").split()


def _release(distribution: metadata.Distribution | None) -> dict[str, str | None]:
    if distribution is None:
        return {"version": None, "commit": None}
    return {"version": distribution.version, "commit": _commit(distribution)}


def _commit(distribution: metadata.Distribution) -> str | None:
    """Known for an install from git or from a checkout, and for a version like 3.4.0+git1a2b3c4."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    if not commit and origin.get("dir_info", {}).get("editable"):
        checkout = origin["url"].removeprefix("file://")
        commit = _first_line("git", "-C", checkout, "rev-parse", "HEAD")
    in_version = re.search(r"\+(?:.*git|g)?([0-9a-f]{7,40})\b", distribution.version)
    return commit or (in_version[1] if in_version else None)


def _driver(device: torch.device, properties: object) -> str | None:
    if device.type == "cuda" and not torch.version.hip:
        return _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    if device.type == "cuda":
        return f"ROCm {torch.version.hip}"
    version = getattr(properties, "driver_version", None)
    return str(version) if version else None


def _operating_system() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return platform.platform(terse=True)


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return name[1]
    return platform.processor() or platform.machine()


def _first_line(*command: str) -> str | None:
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return output.decode(errors="replace").strip().partition("\n")[0] or None
