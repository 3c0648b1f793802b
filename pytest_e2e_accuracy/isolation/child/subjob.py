"""Lets a job that never touches a card, such as triage, run isolated jobs of its own."""

from __future__ import annotations

import os
import sys
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

from pytest_e2e_accuracy.isolation.channel import Message
from pytest_e2e_accuracy.isolation.child.watch import Child, spawn_is_forced
from pytest_e2e_accuracy.isolation.job import Ending, Job
from pytest_e2e_accuracy.isolation.system.scratch import cache_variables, private_temp
from pytest_e2e_accuracy.supervision import Holding, Supervision


def run_subjob(
    call: str,
    arguments: dict[str, Any],
    supervision: Supervision,
    timeout: float,
    log: Path | None = None,
    fresh_cache: bool = False,
) -> Ending:
    """Call `module:function` as `function(its_host, **arguments)` in a child, and wait for it.

    The child is forked from this process, with all that it has imported and patched, unless the
    run spawns. Its host has the fields of `host`, through which it reserves memory: so run one
    at a time. This process must not have used a card or run an operator on several threads.
    """
    shares = {field.name: getattr(supervision, field.name) for field in fields(Supervision)}
    shares["evidence"] = supervision.evidence and str(supervision.evidence)
    cores: int | None = None

    def on_message(message: Message) -> None:
        nonlocal cores
        match message["kind"]:
            case "admit":
                cores = supervision.admit(message["host_bytes"], message["card_bytes"])
                child.channel.send({"cores": cores})
            case "reserve":
                holding = Holding(*message["holding"])
                grant = supervision.reserve(message["wanted"], message["least"], holding)
                child.channel.send({"grant": grant})
            case "release":
                supervision.release(Holding(*message["holding"]))
            case "cores":
                child.channel.send({"cores": cores or 1})

    with private_temp(Path(tempfile.gettempdir())) as temp:
        environ = {
            "TMPDIR": str(temp),
            **(cache_variables(temp / "kernels") if fresh_cache else {}),
        }
        job = Job(
            call, arguments, timeout, str(log) if log else None, supervision=shares, environ=environ
        )
        child = Child()
        try:
            if spawn_is_forced() or sys.platform != "linux":
                child.spawn({**os.environ, **environ})
            else:
                child.fork()
            return child.watch(job, on_message)
        finally:
            child.close()
            supervision.release(Holding())
