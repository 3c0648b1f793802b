"""Turn the workflow's inputs, in the environment, into its jobs, as step outputs."""

import json
import os
import re
import sys
from dataclasses import replace

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.matrix import (
    expand,
    parse_dtypes,
    parse_modes,
    parse_variant,
    parse_variants,
)
from pytest_e2e_accuracy.variants import NO_VARIANT, obstacle

MAX_JOBS = 256  # GitHub's limit for a matrix.
MAX_MINUTES = 350  # GitHub ends a job after 360, and it still has to upload.
MAX_JOB_MINUTES = 5 * 24 * 60  # On a self-hosted runner.


def plain(text: str) -> str:
    """Safe in a file name, a URL and a pattern, and free of the dots that part artifact names."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_-")


def whole_number(name: str, text: str, most: int) -> int:
    if not re.fullmatch("[1-9][0-9]*", text) or int(text) > most:
        raise InputError(f"{name!r} must be a whole number from 1 to {most}, not {text!r}")
    return int(text)


def suite_paths(text: str) -> list[str]:
    paths = list(dict.fromkeys(suite.strip() for suite in text.split(",") if suite.strip()))
    if not paths:
        raise InputError("'suites' is empty")
    if len({plain(path) for path in paths}) < len(paths):
        raise InputError(f"'suites' has names that differ only in punctuation: {text!r}")
    return paths


def categories(device: str, dtypes: str, modes: str, variants: str) -> list[Case]:
    """A case for each, but none where the variant does not apply: that job would check nothing."""
    axes = parse_dtypes(dtypes), parse_modes(modes), parse_variants(variants)
    every = expand(Case("", "", device=device), [""], *axes)
    kept = [case for case in every if not obstacle(case)]
    words = (word for word in variants.split(",") if word.strip().casefold() != "all")
    named = set(map(parse_variant, words)) - {""}
    for case in every:
        if case.variant in named - {other.variant for other in kept}:
            raise InputError(f"no job would check a variant that you named: {obstacle(case)}")
    return kept


def plan_jobs(suites: list[str], cases: list[Case], shards: int) -> list[dict[str, str]]:
    if (count := len(suites) * len(cases) * shards) > MAX_JOBS:
        raise InputError(f"{count} jobs, but GitHub allows {MAX_JOBS} in a matrix")
    return [
        {
            "part": f"{replace(case, suite=plain(suite)).category}_{number}of{shards}",
            "suite": suite,
            "dtype": case.dtype,
            "mode": case.mode,
            "variant": case.variant or NO_VARIANT,
            "shard": f"{number}/{shards}",
        }
        for suite in suites
        for case in cases
        for number in range(1, shards + 1)
    ]


def main() -> None:
    inputs = os.environ
    device = inputs["DEVICE"].strip().casefold()
    if device in ("", "auto"):
        raise InputError("'device' must name a device, or a dead driver would pass on the CPU")
    minutes = whole_number("timeout-minutes", inputs["MINUTES"], MAX_MINUTES)
    if whole_number("job-timeout-minutes", inputs["JOB_MINUTES"], MAX_JOB_MINUTES) <= minutes:
        raise InputError("'job-timeout-minutes' must be over 'timeout-minutes', for the uploads")
    jobs = plan_jobs(
        suite_paths(inputs["SUITES"]),
        categories(device, inputs["DTYPES"], inputs["MODES"], inputs["VARIANTS"]),
        whole_number("shards", inputs["SHARDS"], MAX_JOBS),
    )
    print(f"name={plain(inputs['NAME']) or plain(device)}")
    print(f"matrix={json.dumps({'include': jobs})}")
    print(f"parts={' '.join(job['part'] for job in jobs)}")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
