"""The reference runs of each call. For ranks, each one's run in turn, with the gradients averaged.

No collective takes part, so a fault in one cannot reach them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from torch import Tensor

from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.model.instance import Observation, Observed
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns, Remarks

T = TypeVar("T")


def reference_runs(compiled: CompiledRun, remarks: Remarks) -> list[ReferenceRuns]:
    def of(run: CompiledRun, call: int) -> ReferenceRuns:
        plan = replace(run.plan, device=CPU) if run.plan.eager_on_cpu else run.plan
        if ranks := [of(rank, call) for rank in run.ranks[:: plan.ranks_per_model]]:
            return _ReducedRuns(plan, run.tapes, call, remarks, ranks=ranks)
        return ReferenceRuns(plan, run.tapes, call, remarks)

    return [of(compiled, call) for call in range(len(compiled.observations))]


def by_rank(parts: Sequence[Mapping[str, T]]) -> dict[str, T]:
    return {f"rank{n}:{key}": value for n, part in enumerate(parts) for key, value in part.items()}


@dataclass
class _ReducedRuns(ReferenceRuns):
    ranks: Sequence[ReferenceRuns] = field(kw_only=True)
    """Ranks that compute a call together have one between them, with the first one's draws."""

    @cached_property
    def buffers(self) -> set[str]:
        return set(self._by_rank([dict.fromkeys(rank.buffers) for rank in self.ranks]))

    def initial(self, key: str) -> Tensor | None:
        rank, _, own = key.removeprefix("rank").partition(":")
        return self.ranks[int(rank) // self.plan.ranks_per_model].initial(own)

    @cached_property
    def sure_aliases(self) -> dict[str, set[str]]:
        return self._by_rank([rank.sure_aliases for rank in self.ranks])

    def float64(self) -> Observation:
        return self._reduced(lambda rank: rank.float64())

    def eager(self) -> Observation:
        return self._reduced(lambda rank: rank.eager())

    def rounded(
        self, sample: int, reorders_sums: bool = False, errs_alike: bool = False
    ) -> Observation:
        samples = iter(range(sample * len(self.ranks), (sample + 1) * len(self.ranks)))
        return self._reduced(lambda rank: rank.rounded(next(samples), reorders_sums, errs_alike))

    def _reduced(self, run: Callable[[ReferenceRuns], Observation]) -> Observation:
        keys = {f"{name}.grad" for name, _ in self.plan.module.named_parameters()}
        observations, means = [], dict[str, Tensor]()
        for rank in self.ranks:
            if not (observation := run(rank)):
                return {}
            for key in [key for key in observation if key in keys]:
                share = observation[key].value.div(len(self.ranks))
                means[key] = means[key].add_(share) if key in means else share
                observation[key] = Observed("gradient", means[key])
            observations.append(observation)
        # A weight that one rank leaves unused still gets the others' gradients.
        reduced = {key: Observed("gradient", mean) for key, mean in means.items()}
        return self._by_rank([observation | reduced for observation in observations])

    def _by_rank(self, parts: Sequence[Mapping[str, T]]) -> dict[str, T]:
        return by_rank([part for part in parts for _ in range(self.plan.ranks_per_model)])
