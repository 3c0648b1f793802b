"""Runs a workflow's jobs on this machine: its shell steps for real, GitHub's actions by copying.

The steps that install the package are left out, since the tests already run inside an install.
"""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
WORKFLOWS = ROOT / ".github" / "workflows"
ACCURACY = yaml.safe_load((WORKFLOWS / "accuracy.yml").read_text())
# YAML 1.1 reads the key `on` as True.
INPUTS = ACCURACY[True]["workflow_call"]["inputs"]


@dataclass
class Job:
    failed_steps: list[str] = field(default_factory=list)
    log: str = ""
    summary: str = ""
    outputs: dict[str, str] = field(default_factory=dict)


class WorkflowRun:
    """One run of accuracy.yml. Artifacts are folders: `github/<run id>/<name>`."""

    def __init__(self, folder, run_id, repository, **inputs):
        self.folder = folder
        self.run_id = run_id
        self.repository = repository
        self.artifacts = folder / "github" / str(run_id)
        values = {name: spec.get("default") for name, spec in INPUTS.items()} | inputs
        self.context = {f"inputs.{name}": value for name, value in values.items()}
        self.context |= {"github.token": "", "job.workflow_repository": "", "job.workflow_sha": ""}
        self.context |= {"secrets.HF_TOKEN": "", "secrets.SETUP_TOKEN": ""}

    def plan(self):
        job = self._run_job("plan")
        self.context |= {f"needs.plan.outputs.{k}": v for k, v in job.outputs.items()}
        return job

    def check(self):
        matrix = json.loads(self.context["needs.plan.outputs.matrix"])["include"]
        return [self._run_job("check", row) for row in matrix]

    def report(self):
        return self._run_job("report")

    def during(self, step, process):
        """For a test to replace, to act on a step's shell while it runs."""

    def _run_job(self, name, row=None):
        context = self.context | {f"matrix.{k}": v for k, v in (row or {}).items()}
        workspace = self.folder / "workspace"
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.mkdir()
        job = Job()
        for step in ACCURACY["jobs"][name]["steps"]:
            label = step.get("name") or step["uses"]
            outcome = f"steps.{step.get('id')}.outcome"
            context[outcome] = "skipped"
            if label.startswith("Install") or not _should_run(step, context, job):
                continue
            if "run" in step:
                succeeded = self._shell(step, context, workspace, job)
            else:
                succeeded = self._action(step["uses"], _fill(step["with"], context), workspace)
            context[outcome] = "success" if succeeded else "failure"
            if not succeeded:
                job.failed_steps.append(label)
        if not job.failed_steps:
            job.outputs = _fill(ACCURACY["jobs"][name].get("outputs", {}), context)
        return job

    def _shell(self, step, context, workspace, job):
        summary, output = self.folder / "summary", self.folder / "output"
        summary.write_text("")
        output.write_text("")
        environment = {
            **os.environ,
            "PATH": os.pathsep.join(
                [self._fake_gh(), str(Path(sys.executable).parent), os.defpath]
            ),
            "GITHUB_STEP_SUMMARY": str(summary),
            "GITHUB_OUTPUT": str(output),
            "GITHUB_REPOSITORY": "team/compiler",
            "GITHUB_REF_NAME": "main",
            "GITHUB_BASE_REF": "",
            "GITHUB_RUN_ID": str(self.run_id),
            "GITHUB_SHA": f"commit{self.run_id}",
            **_fill(step.get("env", {}), context),
        }
        with subprocess.Popen(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=workspace,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            self.during(step, process)
            job.log += process.stdout.read()
        job.summary += summary.read_text()
        for line in output.read_text().splitlines():
            key, _, value = line.partition("=")
            context[f"steps.{step['id']}.outputs.{key}"] = value
        return process.returncode == 0

    def _fake_gh(self):
        """A folder with a `gh` that lists the results which runs have uploaded so far."""
        origin = {"head_branch": "main", "repository_id": 1, "head_repository_id": 1}
        artifacts = [
            {"expired": False, "workflow_run": {"id": int(path.parent.name), **origin}}
            for path in self.artifacts.parent.glob("*/*.results")
        ]
        (program := self.folder / "bin" / "gh").parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\necho '{json.dumps({'artifacts': artifacts})}'\n")
        program.chmod(0o755)
        return str(program.parent)

    def _action(self, uses, options, workspace):
        path = workspace / options.get("path", "")
        match uses.partition("@")[0]:
            case "actions/checkout" if "repository" in options:
                path.symlink_to(ROOT)
            case "actions/checkout":
                shutil.copytree(self.repository, path, dirs_exist_ok=True)
            case "actions/upload-artifact":
                return self._upload(path, options)
            case "actions/download-artifact":
                return self._download(path, options)
            case other:
                assert other == "actions/setup-python"
        return True

    def _upload(self, path, options):
        files = [path] if path.is_file() else [f for f in path.rglob("*") if f.is_file()]
        for file in files:
            name = file.relative_to(path.parent if path.is_file() else path)
            assert not re.search(r'[":<>|*?]', f"{options['name']}/{name}"), "GitHub refuses these"
            (target := self.artifacts / options["name"] / name).parent.mkdir(0o755, True, True)
            shutil.copy(file, target)
        return bool(files) or options["if-no-files-found"] != "error"

    def _download(self, path, options):
        store = self.artifacts.with_name(options.get("run-id", self.artifacts.name))
        pattern = options.get("name") or options["pattern"]
        found = [each for each in store.glob("*") if fnmatch.fnmatch(each.name, pattern)]
        for artifact in found:
            merged = "name" in options or "merge-multiple" in options
            shutil.copytree(artifact, path if merged else path / artifact.name, dirs_exist_ok=True)
        return bool(found) or "name" not in options


def _fill(mapping, context):
    return {
        key: re.sub(r"\$\{\{ (.*?) \}\}", lambda match: str(context[match[1]]), str(value))
        for key, value in mapping.items()
    }


def _should_run(step, context, job):
    terms = step.get("if", "").removeprefix("${{ ").removesuffix(" }}").split(" && ")
    if terms[0] in ("always()", "!cancelled()"):
        terms = terms[1:]
    elif job.failed_steps:
        return False
    comparisons = (term.split(" != ") for term in terms if term)
    return all(context[name] != literal.strip("'") for name, literal in comparisons)
