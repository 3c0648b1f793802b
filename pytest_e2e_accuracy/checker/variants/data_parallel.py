"""How each rank wraps its model: in DDP, or sharded by FSDP."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_e2e_accuracy.checker.compile.backends import Backend, telling
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun
from pytest_e2e_accuracy.checker.procedure import NoEffectError, NotApplicableError
from pytest_e2e_accuracy.checker.variants.distributed import Distributed, Layout
from pytest_e2e_accuracy.torch_compat import configs, dynamo

_DEFAULT_BUCKET_BYTES = 25 * 2**20
_NOT_STATIC = "which weights the model uses differs between ranks or steps"


class Ddp(Distributed):
    def require(self, layout: Layout) -> None:
        if len({name.rpartition(".")[0] or name for name in layout.gradient_bytes}) < 2:
            raise NotApplicableError(
                "one layer has all the gradients, so there is nothing to split"
            )

    def wrap(self, module: nn.Module, backend: Backend | None) -> Callable[..., Any]:
        # A small model would fit in one bucket. Its largest weight may outweigh all the rest.
        sizes = self.layout.gradient_bytes.values()
        bucket = min(_DEFAULT_BUCKET_BYTES, (sum(sizes) - max(sizes)) // 2 + 1)
        dynamo.ready_dynamo_for_ddp(bucket)
        # Each rank keeps its own buffers, so that each rank's are checked.
        known = inspect.signature(DistributedDataParallel).parameters
        sync = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        settings: dict[str, Any] = {sync: False, **self._ddp_settings()}
        inner = torch.compile(module, backend=backend) if backend else module
        wrapped = DistributedDataParallel(inner, bucket_cap_mb=bucket / 2**20, **settings)
        self.seen = {"static_graph": wrapped.static_graph}
        return wrapped

    def _ddp_settings(self) -> dict[str, bool]:
        return {"find_unused_parameters": self.layout.has_unused_weights}

    def effect(self, compiled: CompiledRun) -> str:
        pieces = len(compiled.graphs_by_call[-1])
        if not any(graph.is_bucket for graph in compiled.graphs):
            raise NoEffectError("Dynamo split no graph at DDP's buckets")
        return f"{self.summary()} Graphs, once split at the buckets: {pieces}."


class StaticGraphDdp(Ddp):
    def require(self, layout: Layout) -> None:
        super().require(layout)
        if not layout.is_static:
            raise NotApplicableError(_NOT_STATIC)

    def _ddp_settings(self) -> dict[str, bool]:
        return {"static_graph": True}

    def effect(self, compiled: CompiledRun) -> str:
        if not self.seen["static_graph"]:
            raise NoEffectError("DDP does not take the graph for static")
        return f"{super().effect(compiled)} DDP took the graph for static."


class Fsdp(Distributed):
    def require(self, layout: Layout) -> None:
        if not layout.is_static:  # The ranks would wait for each other in different collectives.
            raise NotApplicableError(_NOT_STATIC)

    def wrap(self, module: nn.Module, backend: Backend | None) -> Callable[..., Any]:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(torch.device(self.case.device).type, (dist.get_world_size(),))
        blocks = [module.get_submodule(path) for path in self.layout.blocks]
        judged, compiled = blocks or [module], set[nn.Module]()

        def note_blocks(args: Sequence[Any]) -> None:
            given = set(map(id, args))
            compiled.update(b for b in judged if not given.isdisjoint(map(id, b.parameters())))
            self.seen["compiled"] = len(compiled)

        backend = backend and telling(backend, note_blocks)
        configs.allow_a_graph_for_each(len(blocks))
        # Dynamo stops at the hooks of a sharded module, so people compile what is inside them.
        for part in (*blocks, module):
            if backend:
                part.forward = torch.compile(part.forward, backend=backend)
            fully_shard(part, mesh=mesh)
        sharded = sum(hasattr(weight, "device_mesh") for weight in module.parameters())
        self.seen = {"sharded": sharded, "blocks": len(judged), "compiled": 0}
        return module

    def effect(self, compiled: CompiledRun) -> str:
        share = f"{self.seen['compiled']} of {self.seen['blocks']}"
        if not self.seen["sharded"]:
            raise NoEffectError("no weight was sharded")
        if 2 * self.seen["compiled"] <= self.seen["blocks"]:
            raise NoEffectError(f"only {share} sharded blocks ran a compiled graph")
        return f"{self.summary()} Sharded blocks that ran compiled: {share}."
