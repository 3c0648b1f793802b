"""The yardsticks of a distributed step: each rank's run in turn, with the gradients averaged.

No collective takes part, so a fault in one cannot reach them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from torch import Tensor

from pytest_e2e_accuracy.checker.model.step import Observation, Observed
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns

T = TypeVar("T")


def by_rank(parts: Sequence[Mapping[str, T]]) -> dict[str, T]:
    return {f"rank{n}:{key}": value for n, part in enumerate(parts) for key, value in part.items()}


@dataclass
class ReducedRuns(ReferenceRuns):
    ranks: Sequence[ReferenceRuns] = field(kw_only=True)

    @cached_property
    def buffers(self) -> dict[str, Tensor]:
        return by_rank([rank.buffers for rank in self.ranks])

    @cached_property
    def initial(self) -> dict[str, Tensor]:
        return by_rank([rank.initial for rank in self.ranks])

    def reference(self) -> Observation:
        return self._reduced(lambda rank: rank.reference())

    def eager(self, repetition: int = 0) -> Observation:
        return self._reduced(lambda rank: rank.eager(repetition))

    def rounded(self, sample: int) -> Observation:
        samples = iter(range(sample * len(self.ranks), (sample + 1) * len(self.ranks)))
        return self._reduced(lambda rank: rank.rounded(next(samples)))

    def _reduced(self, run: Callable[[ReferenceRuns], Observation]) -> Observation:
        keys = {f"{name}.grad" for name, _ in self.subject.module.named_parameters()}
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
        return by_rank([observation | reduced for observation in observations])
