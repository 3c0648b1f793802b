"""Ranks with different data, each of which wraps its model in DDP, or shards it by FSDP."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.backends import telling
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.model.call import Call
from pytest_e2e_accuracy.checker.model.first_run import with_call_if_accepted
from pytest_e2e_accuracy.checker.model.other_inputs import other_samples
from pytest_e2e_accuracy.checker.model.shards import is_sharded
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan
from pytest_e2e_accuracy.checker.variants.blocks import find_blocks
from pytest_e2e_accuracy.torch_compat import configs, dynamo

_LEAST_STEPS = 3
"""DDP rebuilds its buckets after the first, and a static graph is trusted from the second."""
_DEFAULT_BUCKET_BYTES = 25 * 2**20


def ddp(plan: Plan, *, is_static: bool = False) -> Plan:
    plan, uses = _on_ranks(plan, must_be_static=is_static)
    weights = {name: p for name, p in plan.module.named_parameters() if p.requires_grad}
    sizes = {name: weights[name].nbytes for name in frozenset().union(*uses)}
    if len({name.rpartition(".")[0] or name for name in sizes}) < 2:
        raise NotApplicableError("one layer has all the gradients, so there is nothing to split")
    # A small model would fit in one bucket. Its largest weight may outweigh all the rest.
    bucket = min(_DEFAULT_BUCKET_BYTES, (sum(sizes.values()) - max(sizes.values())) // 2 + 1)
    unused = {"find_unused_parameters": uses != {frozenset(weights)}}
    entry = partial(_in_ddp, bucket, {"static_graph": True} if is_static else unused)
    return plan.compiled(entry=entry).with_effect(
        "ddp_static_graph" if is_static else "ddp", _split
    )


def ddp_static_graph(plan: Plan) -> Plan:
    return ddp(plan, is_static=True).with_effect("ddp_static_graph", _static)


def fsdp(plan: Plan) -> Plan:
    # Otherwise the ranks would wait for each other in different collectives.
    plan, _ = _on_ranks(plan, must_be_static=True)
    blocks = find_blocks(plan)
    plan = plan.with_settings(configs.a_graph_for_each(len(blocks)))
    plan = plan.compiled(entry=partial(_sharded, blocks, plan.device.type))
    return plan.with_effect("fsdp", partial(_compiled_blocks, len(blocks) or 1))


def _on_ranks(plan: Plan, must_be_static: bool) -> tuple[Plan, set[frozenset[str]]]:
    """Also returns each set of weights that some call gives gradients to."""
    plan.require_no_hooks()
    steps = max(_LEAST_STEPS, len(plan.calls))
    while len(plan.calls) < max(plan.ranks, steps):
        longer = with_call_if_accepted(plan, other_samples(plan.calls[-1].inputs))
        plan = longer or plan.with_call(plan.calls[-2].inputs)
    pool, names, uses = plan.calls, [name for name, _ in plan.module.named_parameters()], set()

    def call_of(rank: int, step: int) -> Call:
        call, seed = pool[(step + rank) % len(pool)], pool[0].seed + 100 * rank + step
        # So that even a mean loss over the same samples gives neighbours other gradients.
        scale = call.gradient_scale / (1 + rank % 2)
        return replace(call, seed=seed, gradient_scale=scale, step=pool[step].step)

    calls = tuple(tuple(call_of(rank, n) for n in range(steps)) for rank in range(plan.ranks))
    for own_calls in calls:
        for observation in map(plan.instance().run, own_calls):
            uses.add(frozenset(name for name in names if f"{name}.grad" in observation))
    if not any(uses):
        raise NotApplicableError("the model has no gradients to reduce")
    if must_be_static and len(uses) > 1:
        raise NotApplicableError("which weights the model uses differs between ranks or steps")
    return replace(plan, calls=calls[0], calls_by_rank=calls, accumulates=False), uses


@runs_their_code
def _in_ddp(
    bucket: int, settings: dict[str, Any], module: nn.Module, compiler: Compiler
) -> Callable[..., Any]:
    dynamo.ready_dynamo_for_ddp(bucket)
    # Each rank keeps its own buffers, so that each rank's are checked.
    known = inspect.signature(DistributedDataParallel).parameters
    sync = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    settings = {sync: False, "bucket_cap_mb": bucket / 2**20, **settings}
    wrapped = DistributedDataParallel(compiler.compile(module), **settings)
    compiler.tally.add("static graph", wrapped.static_graph)
    return wrapped


@runs_their_code
def _sharded(
    paths: Sequence[str], device: str, module: nn.Module, compiler: Compiler, mesh: Any = None
) -> Callable[..., Any]:
    """Over all ranks, unless `mesh` is one axis of a larger one."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    blocks = [module.get_submodule(path) for path in paths]
    waiting = set(blocks or [module])

    def note_blocks(args: Sequence[Any]) -> None:
        given = set(map(id, args))
        ran = {block for block in waiting if not given.isdisjoint(map(id, block.parameters()))}
        waiting.difference_update(ran)
        compiler.tally.add("compiled blocks", len(ran))

    backend = telling(compiler.backend, note_blocks)
    mesh = init_device_mesh(device, (dist.get_world_size(),)) if mesh is None else mesh
    # Dynamo stops at the hooks of a sharded module, so people compile what is inside them.
    for part in (*blocks, module):
        part.forward = compiler.compile(part.forward, backend)
        fully_shard(part, mesh=mesh)
    compiler.tally.add("sharded", sum(map(is_sharded, module.parameters())))
    return module


def _least(compiled: CompiledRun, name: str) -> int:
    return min(rank.tally.total(name) for rank in compiled.ranks)


def _split(compiled: CompiledRun) -> str:
    if not any(graph.is_bucket for graph in compiled.graphs):
        raise NoEffectError("Dynamo split no graph at DDP's buckets")
    return f"Graphs, once split at the buckets: {len(compiled.graphs_by_call[-1])}."


def _static(compiled: CompiledRun) -> str:
    if not _least(compiled, "static graph"):
        raise NoEffectError("DDP does not take the graph for static")
    return "DDP took the graph for static."


def _compiled_blocks(blocks: int, compiled: CompiledRun) -> str:
    if not _least(compiled, "sharded"):
        raise NoEffectError("no weight was sharded")
    if 2 * (count := _least(compiled, "compiled blocks")) <= blocks:
        raise NoEffectError(f"only {count} of {blocks} sharded blocks ran a compiled graph")
    return f"Sharded blocks that ran compiled: {count} of {blocks}."
