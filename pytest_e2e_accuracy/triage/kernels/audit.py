"""Judges every kernel call of the compiled run, and notes the wrong ones in the journal."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.torch_compat import inductor, operators
from pytest_e2e_accuracy.torch_compat.generated import GeneratedCode
from pytest_e2e_accuracy.torch_compat.inductor_ir import (
    BufferReader,
    Buffers,
    Content,
    watch_copies,
)
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.kernels.blame import Blame, Fault
from pytest_e2e_accuracy.triage.kernels.interpreter import is_the_models
from pytest_e2e_accuracy.triage.kernels.recording import Launch, Recording, snapshot
from pytest_e2e_accuracy.triage.kernels.replay import BufferValue, Replay
from pytest_e2e_accuracy.triage.model_map import ModelMap
from pytest_e2e_accuracy.triage.repro import script

_MOST_SCRIPTS = 4


@dataclass
class Audit:
    plan: Plan
    model: ModelMap
    journal: Journal
    is_wanted: Callable[[], bool]
    """Whether the model is in the call that failed."""
    keep_each_launch: bool = False
    """Save a kernel's inputs before it runs, since the process may not outlive it."""
    _readers: dict[Any, BufferReader] = field(default_factory=lambda: defaultdict(BufferReader))
    _scripts: int = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        def on_node(lowering: Any, node: fx.Node, result: Any) -> None:
            self._readers[lowering].add(lowering, node, result)

        def on_copy(lowering: Any, source: Any, copy: Any) -> None:
            self._readers[lowering].add_copy(source, copy)

        operators.require_tensor_tools()
        with (
            inductor.watch_generated_modules(self._instrument, on_node),
            watch_copies(on_copy),
        ):
            yield

    def _instrument(self, lowering: Any, module: Any) -> None:
        graph, reader = lowering.module, self._readers.pop(lowering)
        if not is_the_models(graph):
            return
        code = GeneratedCode(Path(module.__file__).read_text(encoding="utf-8"))
        buffers = reader.read(lowering)
        for name, workspace in code.workspaces.items():
            buffers.reads[name] = {workspace}
        blame = Blame(buffers, self.model, "backward" if lowering.is_backward else "forward")

        def on_launch(call: Launch | None) -> None:
            fault = call and blame.of_call(call, "stopped")
            if call and fault and self.keep_each_launch:
                fault.script = script.write_for_kernel(self.journal.folder / "launch", call)
            self.journal.add("launch", fault and asdict(fault))

        recording, run = Recording(module, code, buffers.versions, on_launch), module.call

        @runs_their_code
        def audited(arguments: list[Any]) -> Any:
            if not self.is_wanted():
                return run(arguments)
            with operators.unobserved():
                inputs = _on_host(arguments)
            recording.start()
            outputs = run(arguments)
            with operators.unobserved(), torch.no_grad():
                self._judge(graph, blame, inputs, recording.stop(), _on_host(list(outputs)))
            return outputs

        module.call = audited

    def _judge(
        self,
        graph: fx.GraphModule,
        blame: Blame,
        inputs: list[Any],
        calls: list[Launch],
        outputs: list[Any],
    ) -> None:
        device = self.plan.device
        observations = list(_buffer_values(blame.buffers, calls))
        observations += _unseen_outputs(graph, blame.buffers, outputs, observations)
        # The replay's noise must not move the generators that the next graph draws from.
        cards = [] if device.type == "cpu" else [device]
        with (
            torch.random.fork_rng(cards, device_type=device.type if cards else "cuda"),
            torch.autocast(device.type, enabled=False),
        ):
            Replay(graph, self.plan).judge(inputs, observations)
        for fault, call, observed in blame.faults(graph, calls, observations):
            if call is not None and self._deserves_a_script(fault):
                self._scripts += 1
                folder = self.journal.folder / f"kernel-{self._scripts}"
                fault.script = script.write_for_kernel(folder, call, observed)
            self.journal.add("fault", asdict(fault))
        judged = {s.call for s in observations if s.excess is not None and s.call is not None}
        self.journal.add("audited", [len(judged), len(calls)])
        for number, call in enumerate(calls):
            excesses = {s.buffer: s.excess for s in observations if s.call == number}
            verdicts = (
                f"{name} {'not judged' if excesses.get(name) is None else f'{excesses[name]:.2g}'}"
                for name in (call.buffers[position] for position in call.after)
            )
            self.journal.add("log", f"{call.kernel.name}: {', '.join(verdicts)}")

    def _deserves_a_script(self, fault: Fault) -> bool:
        """Only a fault that can still turn out to be the one reported."""
        earlier = [Fault(**entry) for entry in self.journal.all("fault")]
        return self._scripts < _MOST_SCRIPTS and not any(
            other.kernel and (other.is_blatant or other.excess >= fault.excess) for other in earlier
        )


def _on_host(values: list[Any]) -> list[Any]:
    return [snapshot(value) if isinstance(value, Tensor) else value for value in values]


def _buffer_values(buffers: Buffers, calls: Sequence[Launch]) -> Iterator[BufferValue]:
    writes = Counter(call.buffers[position] for call in calls for position in call.after)
    written: Counter[str] = Counter()
    seen = set(writes)
    for number, call in enumerate(calls):
        for name, value in call.settled.items():
            if name not in seen and name in buffers.contents:
                seen.add(name)
                content = buffers.contents[name]
                yield BufferValue(name, content, value, trusted=_is_side_result(content.node))
        for position, value in call.after.items():
            name = call.buffers[position]
            written[name] += 1
            versions = buffers.versions.get(name) or [buffers.contents.get(name)]
            # One C++ kernel can make several versions, and then only the last can be placed.
            can_be_placed = writes[name] in (written[name], len(versions))
            if can_be_placed and (version := versions[written[name] - writes[name] - 1]):
                yield BufferValue(name, version, value, call=number)


def _unseen_outputs(
    graph: fx.GraphModule, buffers: Buffers, outputs: list[Any], observations: list[BufferValue]
) -> Iterator[BufferValue]:
    seen = {observed.buffer for observed in observations} | set(buffers.versions)
    nodes = graph.graph.output_node().args[0]
    assert isinstance(nodes, list | tuple)
    for node, name, value in zip(nodes, buffers.outputs, outputs, strict=False):
        is_new = name in buffers.reads and name not in seen
        if name and is_new and isinstance(node, fx.Node) and isinstance(value, Tensor):
            yield BufferValue(name, Content(node, node), value, trusted=_is_side_result(node))


def _is_side_result(node: fx.Node) -> bool:
    """A library's further results may be seeds, or have padding that it never writes."""
    is_part = node.target is operator.getitem and "attention" in str(node.args[0])
    return is_part and bool(node.args[1])
