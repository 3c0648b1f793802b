"""Ranks with the same data, each of which holds a share of every linear layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.model.instance import named_outputs
from pytest_e2e_accuracy.checker.model.shards import is_sharded
from pytest_e2e_accuracy.checker.model.tensors import map_tensors
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan
from pytest_e2e_accuracy.checker.variants.compiled_layers import compiled_layers, counting_layers
from pytest_e2e_accuracy.checker.variants.shard_layout import Layout, find_layout
from pytest_e2e_accuracy.variants import RANKS_PER_SHARD

_AXES = ("data", "model")


def tensor_parallel(plan: Plan) -> Plan:
    """After `fsdp`, each of its ranks becomes several."""
    plan.require_no_hooks()
    ranks = RANKS_PER_SHARD if plan.calls_by_rank else plan.ranks
    layout = find_layout(plan, ranks)
    if not layout.paths:
        raise NotApplicableError("the model calls no nn.Linear that has its weight to itself")
    calls = tuple(own for own in plan.calls_by_rank or [plan.calls] for _ in range(ranks))
    plan = replace(plan, calls_by_rank=calls, ranks_per_model=ranks, accumulates=False)
    entry = partial(_parallel, layout, ranks, plan.device.type, plan.compilation.entry)
    plan = counting_layers(plan.compiled(entry=entry), "split layers", partial(_split, layout))
    return plan.with_effect("tensor_parallel", partial(_effect, layout))


def _effect(layout: Layout, compiled: CompiledRun) -> str:
    count, layers = compiled_layers(compiled, "split layers"), len(layout.paths)
    if 2 * count <= layers:
        raise NoEffectError(f"only {count} of {layers} split layers ran in a compiled graph")
    return (
        f"Split layers that ran compiled: {count} of {layers}. "
        f"Groups with split activations: {len(layout.groups)}."
    )


def _split(layout: Layout, module: nn.Module) -> list[nn.Module]:
    layers = map(module.get_submodule, layout.paths)
    return [layer for layer in layers if all(map(is_sharded, layer.parameters()))]


@runs_their_code
def _parallel(
    layout: Layout,
    ranks: int,
    device: str,
    entry: Callable[..., Callable[..., Any]],
    module: nn.Module,
    compiler: Compiler,
) -> Callable[..., Any]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    if (models := dist.get_world_size() // ranks) > 1:
        both = init_device_mesh(device, (models, ranks), mesh_dim_names=_AXES)
        entry, mesh = partial(entry, mesh=both["data"]), both["model"]
    else:
        mesh = init_device_mesh(device, (ranks,))
    styles: dict[str, Any] = {
        p: ColwiseParallel(output_layouts=Replicate()) for p in layout.singles
    }
    for group in layout.groups:
        styles |= {path: ColwiseParallel() for path in group.columns}
        styles[group.row] = RowwiseParallel()
    for path, style in styles.items():  # Every rank has all the weights, so none need be sent.
        parallelize_module(module.get_submodule(path), mesh, style, src_data_rank=None)
    forward = entry(module, compiler)

    def with_whole_outputs(*args: Any, **kwargs: Any) -> Any:
        outputs = named_outputs(returned := forward(*args, **kwargs))
        whole = {
            id(outputs[key]): DTensor.from_local(outputs[key], mesh, [Shard(axis)]).full_tensor()
            for key, axis in layout.split_outputs.items()
            if key in outputs
        }
        return map_tensors(lambda tensor: whole.get(id(tensor), tensor), returned)

    return with_whole_outputs if layout.split_outputs else forward
