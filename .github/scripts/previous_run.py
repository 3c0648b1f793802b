"""Pick the run to compare with from GitHub's list of artifacts, and give it as a step output."""

import json
import os
import sys

# A pull request is compared with the branch that it would be merged into.
branch = os.environ.get("GITHUB_BASE_REF") or os.environ["GITHUB_REF_NAME"]
runs = [
    run["id"]
    for artifact in json.load(sys.stdin)["artifacts"]
    if not artifact["expired"]
    and (run := artifact.get("workflow_run"))
    and run["id"] < int(os.environ["GITHUB_RUN_ID"])
    and run["head_branch"] == branch
    # A fork's branch may have the same name.
    and run["head_repository_id"] == run["repository_id"]
]
print(f"run={max(runs, default='')}")
