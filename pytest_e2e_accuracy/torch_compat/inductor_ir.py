"""Reads Inductor's IR to tell which graph node's value each buffer holds, and when."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from unittest import mock

from torch import fx

from pytest_e2e_accuracy.torch_compat.lookup import private

_IR = "torch._inductor.ir"
_CLASSES = (
    "IRNode",
    "MutableBox",
    "Loops",
    "Buffer",
    "ComputedBuffer",
    "TemplateBuffer",
    "View",
    "SqueezeView",
    "ReinterpretView",
)


@dataclass(frozen=True)
class Content:
    """The value of `node` once `after` has run. The two differ where a view of it is changed."""

    node: fx.Node
    after: fx.Node
    partial_sums: bool = False
    """The last axis is still to be summed, by the second half of a split reduction."""


@dataclass
class Buffers:
    contents: dict[str, Content] = field(default_factory=dict)
    """Of the buffers that are written once."""
    versions: dict[str, list[Content | None]] = field(default_factory=dict)
    """Of the others, after each generated write."""
    finals: dict[str, Content] = field(default_factory=dict)
    """Of those others, after the last write, whoever makes it."""
    reads: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    origins: dict[str, set[fx.Node]] = field(default_factory=lambda: defaultdict(set))
    external: set[str] = field(default_factory=set)
    """Those that a library's kernels compute."""
    outputs: list[str | None] = field(default_factory=list)


class BufferReader:
    """Sees one graph as it is lowered. A buffer's `origin_node` alone is too often missing."""

    def __init__(self) -> None:
        # By identity. The objects are kept so that no other can take their `id`.
        self._nodes: dict[int, tuple[Any, fx.Node]] = {}
        self._results: dict[int, tuple[Any, fx.Node]] = {}
        self._made_by: dict[str, fx.Node] = {}
        self._operations_seen = 0

    def add(self, lowering: Any, node: fx.Node, result: Any) -> None:
        if (value := _whole_value(result)) is not None:
            self._nodes.setdefault(id(value), (value, node))
        while isinstance(result, _ir().IRNode):
            self._results[id(result)] = result, node
            result = result.data if isinstance(result, _ir().MutableBox) else None
        for operation in lowering.operations[self._operations_seen :]:
            self._made_by[operation.operation_name] = node
        self._operations_seen = len(lowering.operations)

    def add_copy(self, source: Any, copy: Any) -> None:
        """A library's kernel may need a node's value in another layout."""
        if id(source) in self._results and (value := _whole_value(copy)) is not None:
            self._nodes[id(value)] = value, self._results[id(source)][1]

    def read(self, lowering: Any) -> Buffers:
        buffers = Buffers(outputs=[_name(output) for output in lowering.graph_outputs])
        changes = defaultdict(list)
        for operation in lowering.operations:
            for buffer in operation.get_outputs():
                for name in buffer.get_mutation_names() or [buffer.get_name()]:
                    buffers.reads[name] |= {read.name for read in operation.get_read_writes().reads}
                    buffers.origins[name] |= set(operation.get_origins())
                    if buffer.get_mutation_names():
                        changes[name].append(operation)
        for buffer in lowering.buffers:
            name = buffer.get_name()
            if not isinstance(buffer, _ir().ComputedBuffer | _ir().TemplateBuffer):
                buffers.external.add(name)
            is_constant = name not in changes and not buffer.get_mutation_names()
            # A buffer that took over another's memory is still passed when it is never stored.
            is_stored = name not in lowering.inplaced_to_remove
            if is_constant and is_stored and (node := self._holder(buffer)):
                buffers.contents[name] = Content(node, node)
        for name, content in list(buffers.contents.items()):
            if partial := _first_half(lowering, name, buffers):
                buffers.contents[partial] = Content(content.node, content.node, partial_sums=True)
        for name, operations in changes.items():
            buffer = lowering.try_get_buffer(name)
            buffers.versions[name] = self._versions(buffer, operations)
            writer = self._made_by.get(operations[-1].get_operation_name())
            if writer and (holder := self._holder(buffer)):
                buffers.finals[name] = Content(holder, writer)
        return buffers

    def _holder(self, buffer: Any) -> fx.Node | None:
        buffer = _whole_value(buffer) or buffer
        known = (self._nodes.get(id(part)) for part in (getattr(buffer, "data", None), buffer))
        return next((entry[1] for entry in known if entry), None)

    def _versions(self, buffer: Any, operations: list[Any]) -> list[Content | None]:
        holder = self._holder(buffer)
        writers = [self._made_by.get(operation.get_operation_name()) for operation in operations]
        versions: list[Content | None] = []
        if isinstance(buffer, _ir().ComputedBuffer):
            versions.append(Content(holder, holder) if holder and holder not in writers else None)
        for number, (operation, writer) in enumerate(zip(operations, writers, strict=True)):
            if isinstance(operation, _ir().ComputedBuffer):
                is_done = holder and writer and writer not in writers[number + 1 :]
                versions.append(Content(holder, writer) if is_done and holder and writer else None)
        return versions


def watch_copies(on_copy: Callable[[Any, Any, Any], None]) -> AbstractContextManager[Any]:
    """Show the `GraphLowering`, the source and the copy."""
    for name in _CLASSES:  # Later, Dynamo would pass the error off as the backend's.
        private(f"{_IR}:{name}")
    copy_input = private(f"{_IR}:ExternKernel.copy_input")
    virtualized = private("torch._inductor.virtualized:V")

    def copy_and_show(source: Any) -> Any:
        copy = copy_input(source)
        on_copy(virtualized.graph, source, copy)
        return copy

    return mock.patch.object(_ir().ExternKernel, "copy_input", staticmethod(copy_and_show))


@cache
def _ir() -> Any:
    return private(_IR)


def _whole_value(result: Any) -> Any:
    """The computation or buffer with all of a node's elements, in their order."""
    ir = _ir()
    while True:
        if isinstance(result, ir.MutableBox | ir.View | ir.SqueezeView) or _is_reshape(result):
            result = result.data
        else:
            return result if isinstance(result, ir.Loops | ir.Buffer) else None


def _is_reshape(view: Any) -> bool:
    if not isinstance(view, _ir().ReinterpretView):
        return False
    ours, theirs = view.get_layout(), view.data.get_layout()
    if ours.offset != theirs.offset or ours.dtype != theirs.dtype:
        return False
    ours_axes, theirs_axes = (
        [axis for axis in zip(layout.size, layout.stride, strict=True) if axis[0] != 1]
        for layout in (ours, theirs)
    )
    return ours_axes == theirs_axes or bool(
        view.get_numel() == view.data.get_numel()
        and ours.is_contiguous()
        and theirs.is_contiguous()
    )


def _first_half(lowering: Any, name: str, buffers: Buffers) -> str | None:
    if len(buffers.reads[name]) != 1:
        return None
    (source,) = buffers.reads[name]
    halves = [lowering.try_get_buffer(source), lowering.try_get_buffer(name)]
    are_sums = all(
        isinstance(half, _ir().ComputedBuffer) and half.get_reduction_type() == "sum"
        for half in halves
    )
    is_split = are_sums and list(halves[0].get_size()[:-1]) == list(halves[1].get_size())
    return source if is_split and source not in buffers.contents else None


def _name(output: Any) -> str | None:
    with suppress(NotImplementedError, AttributeError):
        return str(output.get_name())
    return None
