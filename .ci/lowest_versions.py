"""Print the lowest version that pyproject.toml allows of each library, as pip's requirements."""

import re
import sys
from pathlib import Path

import tomli

# A build of several gigabytes, whose floor is a pre-release.
NOT_PINNED = ("torch",)

project = tomli.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = (listed for name, listed in project["optional-dependencies"].items() if name != "dev")
for listed in (project["dependencies"], *extras):
    for requirement in listed:
        floor = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
        if floor is None:
            sys.exit(f"pyproject.toml: {requirement!r} must start with NAME>=VERSION")
        if floor[1] not in NOT_PINNED:
            print(f"{floor[1]}=={floor[2]}", *requirement.partition(";")[1:])
