"""Turn the workflow's inputs, in the environment, into its jobs, as step outputs."""

import itertools
import json
import os
import re
import sys

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.matrix import parse_dtypes, parse_modes

MAX_JOBS = 256  # GitHub's limit for a matrix.


def plain(text: str) -> str:
    """Safe in a file name, a URL and a pattern, and free of the dots that part artifact names."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_-")


def plan_jobs(suites: str, dtypes: str, modes: str, shards: str) -> list[dict[str, str]]:
    paths = list(dict.fromkeys(suite.strip() for suite in suites.split(",") if suite.strip()))
    if not paths:
        raise InputError("'suites' is empty")
    if len({plain(path) for path in paths}) < len(paths):
        raise InputError(f"'suites' has names that differ only in punctuation: {suites!r}")
    if not re.fullmatch("[1-9][0-9]*", shards):
        raise InputError(f"'shards' must be a whole number from 1, not {shards!r}")
    categories = list(itertools.product(paths, parse_dtypes(dtypes), parse_modes(modes)))
    if (count := len(categories) * int(shards)) > MAX_JOBS:
        raise InputError(f"{count} jobs, but GitHub allows {MAX_JOBS} in a matrix")
    return [
        {
            "part": f"{plain(suite)}_{dtype}_{mode}_{number}of{shards}",
            "suite": suite,
            "dtype": dtype,
            "mode": mode,
            "shard": f"{number}/{shards}",
        }
        for suite, dtype, mode in categories
        for number in range(1, int(shards) + 1)
    ]


def main() -> None:
    device = os.environ["DEVICE"].strip()
    if device.casefold() in ("", "auto"):
        raise InputError("'device' must name a device, or a dead driver would pass on the CPU")
    jobs = plan_jobs(*(os.environ[name] for name in ("SUITES", "DTYPES", "MODES", "SHARDS")))
    print(f"name={plain(os.environ['NAME']) or plain(device)}")
    print(f"matrix={json.dumps({'include': jobs})}")
    print(f"parts={' '.join(job['part'] for job in jobs)}")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
