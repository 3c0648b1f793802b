"""Looks for the shortest script that fails as the case does."""

from __future__ import annotations

import tokenize
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.torch_compat import configs, scripts
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.kernels.blame import Fault
from pytest_e2e_accuracy.triage.lab import Lab, OutOfTimeError
from pytest_e2e_accuracy.triage.model_map import common_ancestor, is_within
from pytest_e2e_accuracy.triage.repro import script, trying
from pytest_e2e_accuracy.triage.repro.listing import Listing
from pytest_e2e_accuracy.triage.stages import Stage
from pytest_e2e_accuracy.triage.symptoms import signature
from pytest_e2e_accuracy.variants import parts, rows

_SHARE_FOR_SHRINKING = 0.3
_MOST_CUTS = 12
_KEYS_KEPT = 3
_PLAINLY_WRONG = 0.1
"""For a key whose failure has no figure."""
_SHORT_ENOUGH = 20
"""Lines, where a kernel already shows the place."""


@dataclass(frozen=True)
class Candidate:
    """A script that may be delivered, if it fails in a new interpreter."""

    path: Path
    bare: str
    """Its text without the user's `--e2e-import` modules."""
    graph: str | None = None
    module: str = ""
    """The innermost one that has all of its lines."""


@dataclass
class ReproSearch:
    lab: Lab
    survey: Journal
    stage: Stage
    module: str | None
    fault: Fault | None
    """Of a kernel, where one was found."""
    obstacles: list[str] = field(default_factory=list)
    """Why some scripts showed nothing either way."""

    @property
    def user_modules(self) -> list[str]:
        return [*self.lab.case.imports, *self._needed_modules]

    @property
    def _needed_modules(self) -> list[str]:
        """The backend's, and those without which quantised weights cannot be loaded."""
        module, is_callable, _ = self.stage.backend.partition(":")
        return [*self._libraries, *([module] if is_callable else [])]

    @property
    def _libraries(self) -> list[str]:
        return list(self.survey.last("model", {}).get("libraries", ()))

    def _job_arguments(self, path: Path) -> dict[str, Any]:
        case = replace(self.lab.case, imports=(*self.lab.case.imports, *self._libraries))
        return {"case": case.to_json(), "memory": self.lab.memory, "path": str(path)}

    def candidates(self) -> Iterator[Candidate]:
        """Best first. A graph that Dynamo captured wrongly cannot show Dynamo's fault."""
        kinds = {finding.kind for finding in self.lab.failure.failures}
        is_about_values = kinds.isdisjoint(("refusal", "state")) and not self._uses_caches
        if is_about_values and self.stage.name != "dynamo":
            graphs = self.survey.all("graph")
            for graph in sorted(graphs, key=lambda g: (not self._own_lines(g), g["draws"])):
                yield from self._from_graph(graph)
        variant = self.lab.case.variant
        if not all(row.is_in_source for row in rows(variant)):
            self.obstacles.append(f"The model's source was not tried: it is without {variant}.")
            return
        if is_about_values and (candidate := self._from_model()):
            yield candidate
        yield from self._from_calls()

    @property
    def _uses_caches(self) -> bool:
        return "warm_cache" in parts(self.lab.case.variant)

    def captured_lines(self) -> str | None:
        """What Dynamo made of the guilty module."""
        for graph in self.survey.all("graph"):
            if lines := self._own_lines(graph):
                return Listing(**graph["listing"]).function(lines[0], lines[-1] + 1)
        return None

    def _own_lines(self, graph: dict[str, Any]) -> list[int]:
        return [
            number
            for number, stack in enumerate(graph["listing"]["modules"])
            if self.module is not None and any(is_within(p, self.module) for p in stack or [""])
        ]

    def _from_graph(self, graph: dict[str, Any]) -> Iterator[Candidate]:
        total, own = len(graph["listing"]["lines"]), self._own_lines(graph)
        spans = [(0, total)]
        if own:  # The fault may need its neighbours, for a layout or a fusion.
            start, stop = own[0], own[-1] + 1
            margin = max(stop - start, 4)
            spans[:0] = [(start, stop), (max(start - margin, 0), min(stop + margin, total))]
        shrunk = False
        for span in dict.fromkeys(spans):
            if candidate := self._try_lines(graph, *span):
                smaller: list[Candidate] = []
                if not shrunk and (self.fault is None or span[1] - span[0] > _SHORT_ENOUGH):
                    shrunk = True
                    with suppress(OutOfTimeError), self.lab.share(_SHARE_FOR_SHRINKING):
                        smaller += self._shrink(graph, *span)
                yield from smaller[-1:]
                yield candidate

    def _shrink(self, graph: dict[str, Any], start: int, stop: int) -> Iterator[Candidate]:
        """Bisect for the last line that is needed, and then for the first."""
        cuts = _MOST_CUTS
        for from_end in (True, False):
            spare = stop - start - 1
            while spare and cuts:
                cuts, step = cuts - 1, (spare + 1) // 2
                span = (start, stop - step) if from_end else (start + step, stop)
                if candidate := self._try_lines(graph, *span):
                    yield candidate
                    (start, stop), spare = span, spare - step
                else:
                    spare = step - 1

    def _try_lines(self, graph: dict[str, Any], start: int, stop: int) -> Candidate | None:
        listing = Listing(**graph["listing"])
        conditions = replace(
            self._conditions(graph["draws"]), training=graph["training"], autocast=graph["autocast"]
        )
        function = listing.function(start, stop)
        names, dynamic = listing.inputs(start, stop), listing.dynamic_axes(start, stop)
        bare = script.for_graph(function, names, dynamic, conditions)
        files = sorted(map(str, self.survey.folder.glob(f"{graph['name']}-call-*.pt")))
        arguments = {"graph": {**graph, "files": files}, "lines": [start, stop]}
        label = f"lines {start} to {stop} of {graph['name']}"
        path = self._try(
            trying.try_lines, script.with_imports(bare, self.user_modules), arguments, label
        )
        if path is None:
            return None
        final = path.with_name(trying.FINAL_GRAPHS)
        if final.exists():
            function += "\n\n\n# The same after Inductor's passes:\n\n" + final.read_text("utf-8")
        module = common_ancestor(
            stack[-1] if stack else "" for stack in listing.modules[start:stop]
        )
        return Candidate(path, script.with_imports(bare, self._needed_modules), function, module)

    def _from_model(self) -> Candidate | None:
        model, (source, folders) = self.survey.last("model"), self._model_source()
        bare = script.for_model(source, self.lab.case, model, self._model_conditions())
        text = script.with_imports(bare, self.user_modules, folders)
        arguments = {"inputs": str(self.survey.folder / "model-inputs.pt")}
        path = self._try(trying.try_model, text, arguments, "the model's source")
        return Candidate(path, script.with_imports(bare, self._needed_modules)) if path else None

    def _from_calls(self) -> Iterator[Candidate]:
        """For what one call's numbers cannot show: memory, state, refusals and stale weights."""
        lab, model, (source, folders) = self.lab, self.survey.last("model"), self._model_source()
        failures = lab.failure.failures[:_KEYS_KEPT]
        refusals = [finding.key for finding in failures if finding.kind == "refusal"]
        # Eager may be off by the bound too, in the other direction.
        tolerances = {
            finding.key: 2 * finding.resolution if finding.resolution else _PLAINLY_WRONG
            for finding in failures
            if finding.kind not in ("refusal", "draw")
        }
        if not (refusals or tolerances or lab.failure.status is Status.FAIL_TO_RUN):
            return
        for twice in (False, True)[: 1 + self._uses_caches]:
            conditions, path = self._model_conditions(), lab.new_folder() / script.NAME
            bare = script.for_calls(source, lab.case, model, conditions, tolerances, twice)
            path.write_text(script.with_imports(bare, self.user_modules, folders), encoding="utf-8")
            common = self._job_arguments(path)
            calls = str(self.survey.folder / "model-calls.pt")
            if lab.job(
                trying.save_calls, {**common, "calls": calls, "refusals": refusals}
            ).returned:
                yield Candidate(path, script.with_imports(bare, self._needed_modules))

    def _model_source(self) -> tuple[str, list[str]]:
        """With the folders that it may import from. Both are empty for a shipped suite."""
        case = self.lab.case
        file = Path(case.source).resolve()
        file = file / f"{case.model}.py" if file.is_dir() else file
        if not (case.source and file.is_file()):
            return "", []
        with tokenize.open(file) as opened:
            return opened.read(), [str(file.parent)]

    def _model_conditions(self) -> script.Conditions:
        model = self.survey.last("model")
        conditions = self._conditions(model["draws"])
        return replace(conditions, arguments=conditions.arguments | model["arguments"])

    def _conditions(self, draws: bool) -> script.Conditions:
        model, settings = self.survey.last("model"), self.survey.last("settings", {})
        if draws:
            settings[configs.of_inductor("fallback_random")] = True
        return script.Conditions(
            self.stage.backend,
            model["device"],
            model["training"],
            model["autocast"],
            model["tf32"],
            model["scale"],
            settings,
            guarded=self.fault is not None and self.fault.symptom == "overran",
            arguments=model["backend_arguments"]
            if self.stage.backend == self.lab.case.backend
            else {},
        )

    def _try(
        self, job: Callable[..., str], text: str, arguments: dict[str, Any], label: str
    ) -> Path | None:
        lab = self.lab
        path = lab.new_folder() / script.NAME
        path.write_text(text, encoding="utf-8")
        common = self._job_arguments(path)
        for _ in range(lab.runs_for_a_cure):
            ending = lab.job(job, {**common, **arguments})
            if lab.failure.status is Status.FAIL_TO_RUN:
                fails = signature(ending.error) == signature(lab.failure.message)
            else:
                died = ending.signal is not None and scripts.STARTED in ending.output_tail
                fails = bool(ending.value) or died
            outcome = ending.value or "right" if ending.returned else ending.cause
            print(f"[{lab.elapsed:4.0f} s] {label}: {outcome[:300]}")
            if fails:
                return path
        if not ending.returned:
            error = ending.cause.partition("\n")[0][:200]
            self.obstacles.append(f"The script of {label} stopped in another way: {error}")
        path.with_suffix(".pt").unlink(missing_ok=True)
        return None
