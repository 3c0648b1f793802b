"""Runs Inductor's final graph eagerly, to learn what its kernels should have computed."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.model.precision import unit_of
from pytest_e2e_accuracy.checker.model.tensors import with_same_strides
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.verdict import limits
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion
from pytest_e2e_accuracy.result import Verdict
from pytest_e2e_accuracy.torch_compat import operators
from pytest_e2e_accuracy.torch_compat.dynamo import example_size
from pytest_e2e_accuracy.torch_compat.inductor_ir import Content
from pytest_e2e_accuracy.torch_compat.operators import is_mutating

_NOISY_RUNS = 3
_NARROW = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(eq=False)
class BufferValue:
    """What a buffer really held."""

    buffer: str
    content: Content
    value: Tensor
    call: int | None = None
    """The number of the kernel call that wrote it, if one did."""
    trusted: bool = False
    """To be used without being judged."""
    excess: float | None = None
    """Its error as a multiple of what is allowed. Set by the replay, if it could judge."""
    expected: limits.Limits | None = None
    """Set by the replay, for a script, if the value is wrong."""


class Replay:
    """Evaluates each node once in float64, and a few times as it is, from slightly noisy inputs.

    Wherever the compiled run's own value is known, it is judged and then takes the node's place.
    So each kernel is judged on the inputs that it really had, and errors do not add up.
    """

    def __init__(self, graph: fx.GraphModule, plan: Plan) -> None:
        self._graph, self._reference_device = graph, plan.reference_device
        self._tolerance, self._tf32 = plan.tolerance, plan.precision.tf32
        # None where a value cannot be known, as after a random draw.
        self._values: dict[fx.Node, list[Any] | None] = {}
        self._inputs: dict[fx.Node, Any] = {}

    def judge(self, inputs: Sequence[Any], observations: Sequence[BufferValue]) -> None:
        nodes = list(self._graph.graph.nodes)
        self._inputs = dict(
            zip(self._graph.graph.find_nodes(op="placeholder"), inputs, strict=True)
        )
        due = defaultdict(list)
        for observed in observations:
            due[observed.content.after].append(observed)
        last_use = {}
        for node in nodes:
            for used in (node, *node.all_input_nodes, *(s.content.node for s in due[node])):
                last_use[used] = node
        done_with = defaultdict(list)
        for used, node in last_use.items():
            done_with[node].append(used)
        for node in nodes:
            if node.op not in ("placeholder", "output"):
                self._values[node] = self._evaluate(node)
            for observed in due[node]:
                self._compare(observed)
            for used in done_with[node]:
                self._values.pop(used, None)

    def _value(self, node: fx.Node) -> list[Any] | None:
        if node in self._inputs:  # Only now, to keep few of them on the card at once.
            self._values[node] = self._spread(self._inputs.pop(node), node)
        return self._values.get(node)

    def _evaluate(self, node: fx.Node) -> list[Any] | None:
        if node.op == "get_attr":
            return self._spread(operator.attrgetter(str(node.target))(self._graph), node)
        inputs = {used: self._value(used) for used in node.all_input_nodes}
        known = {used: values for used, values in inputs.items() if values is not None}

        def run(number: int, convert: Callable[[Any], Any] = lambda value: value) -> Any:
            arguments = fx.map_arg((node.args, node.kwargs), lambda used: known[used][number])
            args, kwargs = operators.map_leaves(convert, arguments)
            return node.target(*args, **kwargs)  # type: ignore[operator]

        try:
            if len(known) < len(inputs) or _is_arbitrary(node):
                raise LookupError
            noisy = [run(number) for number in range(1, 1 + _NOISY_RUNS)]
        except Exception as error:  # Also a fused lowering, which takes IR and not tensors.
            if is_trouble(error):
                raise
            if _changes_an_input(node):
                self._values[node.all_input_nodes[0]] = None
            return None
        try:
            exact = noisy[0] if node.target is torch.ops.aten.view.dtype else run(0, self._widen)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            if is_trouble(error):
                raise
            exact = noisy[0]  # Not every operator exists in float64.
        return [operators.map_leaves(self._widen, exact), *noisy]

    def _compare(self, observed: BufferValue) -> None:
        node, seen = observed.content.node, observed.value
        example = node.meta.get("val")
        if not isinstance(example, Tensor):
            return
        if observed.content.partial_sums:
            seen = seen.cpu().double().sum(-1).to(example.dtype)
        values = self._value(node)
        shape = values[0].shape if values else torch.Size(example_size(example.shape))
        if seen.numel() != shape.numel() or seen.dtype != example.dtype:
            return
        if values and self._value(observed.content.after) and not observed.trusted:
            reference, *samples = (value.reshape(seen.shape) for value in values)
            criterion = Criterion(unit_of(seen.dtype, self._tf32), self._tolerance)
            finding = limits.finding_of(seen, reference, samples, criterion)
            observed.excess = None if finding.verdict is Verdict.UNCHECKED else finding.ratio
            if finding.verdict is Verdict.FAIL:
                expected = limits.limits_of(reference, samples, criterion)
                observed.expected = expected and limits.with_margin(expected, finding.ratio)
        real = self._spread(seen.reshape(shape), node)
        if values and 0 not in values[1].stride():  # In place, for the sake of its views.
            for value, replacement in zip(values, real, strict=True):
                value.copy_(replacement)
        else:
            self._values[node] = real

    def _spread(self, value: Any, node: fx.Node) -> list[Any]:
        """A real value as each of the runs gets it."""
        # Freezing packs weights into a layout that only their own operator can read.
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return [value] * (1 + _NOISY_RUNS)
        device = getattr(node.meta.get("val"), "device", value.device)
        exact = with_same_strides(value, lambda span: self._widen(span.to(device, copy=True)))
        noisy = (
            with_same_strides(value, lambda span: _jitter(span.to(device, copy=True)))
            for _ in range(_NOISY_RUNS)
        )
        return [exact, *noisy]

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float64 if value in _NARROW else value
        if isinstance(value, torch.device):
            return value if value.type == "cpu" else self._reference_device
        if isinstance(value, Tensor):
            return value.to(self._widen(value.device), self._widen(value.dtype))
        return value


def _jitter(tensor: Tensor) -> Tensor:
    """A kernel may use a value before it is rounded. Whole numbers, as in masks, are exact."""
    if tensor.dtype not in _NARROW:
        return tensor
    reach = 2 * unit_of(tensor.dtype)
    noise = torch.empty_like(tensor, dtype=torch.float32).uniform_(1 - reach, 1 + reach)
    return torch.where(tensor == tensor.round(), tensor, noise.mul_(tensor).to(tensor.dtype))


def _is_arbitrary(node: fx.Node) -> bool:
    name = str(node.target)
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return (is_random and "attention" not in name) or "inductor_rand" in name or "empty" in name


def _changes_an_input(node: fx.Node) -> bool:
    return hasattr(node.target, "overloadpacket") and is_mutating(node.target)
