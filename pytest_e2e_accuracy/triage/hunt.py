"""The hunt from end to end. It runs no model itself: each question goes to an experiment."""

from __future__ import annotations

import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.result import Attempt, Status, Triage
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError
from pytest_e2e_accuracy.triage import from_places, stages, switches
from pytest_e2e_accuracy.triage.bug_report import bug_report
from pytest_e2e_accuracy.triage.experiment import Trial
from pytest_e2e_accuracy.triage.kernels.finder import KernelFindings, find_kernel
from pytest_e2e_accuracy.triage.lab import Effect, Experiment, Lab, OutOfTimeError
from pytest_e2e_accuracy.triage.model_map import Submodule, is_within
from pytest_e2e_accuracy.triage.modules import ModuleSearch
from pytest_e2e_accuracy.triage.operators.finder import find_operator
from pytest_e2e_accuracy.triage.repro import delivery, script
from pytest_e2e_accuracy.triage.repro.search import ReproSearch
from pytest_e2e_accuracy.triage.settings import SettingSearch
from pytest_e2e_accuracy.triage.symptoms import label
from pytest_e2e_accuracy.variants import parts, reach, simpler

_NO_COMPILER = "The compiler is not involved: the model fails in eager mode."
_OBSTACLES_TOLD = 2
_LIMIT_OF_REACH = {
    "module": "looks for no kernel",
    "repro": "looks for no kernel or module",
    "stage": "looks only for the stage and a setting",
    "variant": "cannot narrow a failure down",
}


def hunt(case: Case, attempt: Attempt, supervision: Supervision, budget: float) -> Triage:
    """Spends at most `budget` seconds, and writes its files to `supervision.evidence`."""
    assert supervision.evidence is not None
    supervision.evidence.mkdir(parents=True, exist_ok=True)
    case = replace(case, seed=attempt.seed, size=attempt.size or case.size)
    with tempfile.TemporaryDirectory(prefix="triage-") as scratch:
        lab = Lab(case, attempt, supervision, budget, Path(scratch))
        return _Hunt(case, lab, supervision.evidence).run()


class _Hunt:
    survey: Experiment
    """The first experiment that failed again, with its record of the model and its graphs."""
    stage: stages.Stage

    def __init__(self, case: Case, lab: Lab, evidence: Path) -> None:
        self.case, self.lab, self.evidence = case, lab, evidence
        self.places = lab.failure.places
        """Kept apart, since the failure in a simpler variant has none."""
        self.found = Triage()
        self.kernels = KernelFindings()
        self.kernel_repro: delivery.Delivered | None = None
        self.repro_output = ""

    def run(self) -> Triage:
        if self.places and not self.lab.failure.failures:
            self.found = from_places.without_a_hunt(self.places[0])
            self._write_report()
        else:
            self._experiment()
        self._note(seconds=round(self.lab.elapsed, 1))
        return self.found

    def _experiment(self) -> None:
        self._step("Whether it repeats", self._repeat, 1)
        if self.found.failed_runs and self._suspects_the_device:
            self._step("The operator", self._find_operator, 1)
            self._write_report()
        elif self.found.failed_runs and self.found.stage is None:
            self._step("Whether the variant matters", self._simplify_variant, 0.5)
            self._narrow_down()
            self._fill_in()
            self._note(cause=self._cause())
            self._write_report()
        else:
            self._fill_in()

    def _fill_in(self) -> None:
        self.found = from_places.filled_in(self.found, self.places, self._surveyed("modules", []))

    def _surveyed(self, topic: str, default: Any) -> Any:
        return self.survey.journal.last(topic, default) if hasattr(self, "survey") else default

    @property
    def _suspects_the_device(self) -> bool:
        return "eager_device" in parts(self.lab.case.variant)

    def _find_operator(self) -> None:
        self._note(stage="eager_device", direction=stages.find_direction(self.survey))
        found = find_operator(self.lab)
        self.survey.journal.add("environment", found.journal.last("environment", {}))
        self._note(*found.notes)
        if (guilty := found.guilty) is None:
            return
        self._note(kernel=guilty.operator, direction=guilty.direction)
        self._note(cause=f"eager_device: {guilty.operator}")
        modules = (m for m in found.journal.last("modules") if is_within(guilty.module, m["path"]))
        self._note_module(max(modules, key=lambda module: len(module["path"])))
        path = Path(guilty.script)
        bare = path.read_text(encoding="utf-8")
        path.write_text(script.with_imports(bare, self.lab.case.imports), encoding="utf-8")
        if repro := delivery.deliver(self.lab, path, bare, self.evidence):
            self._keep_repro(repro)
        else:
            self._note("Run alone in a fresh process, the operator did not fail.")

    def _narrow_down(self) -> None:
        variant = self.lab.case.variant
        depth = reach(variant)
        if depth != "kernel":
            self._note(f"Under {variant}, triage {_LIMIT_OF_REACH[depth]}.")
        if depth == "variant":
            self._note(stage=variant, direction=stages.find_direction(self.survey))
            return
        self._step("The stage", self._find_stage, 1)
        if not hasattr(self, "stage"):
            return
        # The kernel points to the module, and the module to a short repro. At full size those two
        # can use up the budget, so the kernel's own repro comes first. A setting gets what is left.
        if depth == "kernel":
            self._step("The kernel", self._find_kernel, 0.6)
            self._step("The kernel's repro", self._confirm_kernel, 1)
        if depth in ("kernel", "module"):
            self._step("The module", self._find_module, 0.6)
        if depth != "stage":
            self._step("A repro", self._find_repro, 0.85)
        if self.kernel_repro and self.found.repro is None:
            self._keep_repro(self.kernel_repro)
        self._step("A setting", self._find_setting, 1)

    def _step(self, subject: str, step: Callable[[], None], share: float) -> None:
        try:
            with self.lab.share(share):
                step()
        except OutOfTimeError:
            self._note(f"{subject}: the search ran out of time.")
        except MovedApiError as error:
            self._note(f"{subject}: the search stopped: {error}.")
        except Exception as error:  # A private part of torch may have changed. Other steps stand.
            traceback.print_exc()
            self._note(f"{subject}: the search broke down: {type(error).__name__}: {error}")

    def _note(self, *notes: str, **findings: Any) -> None:
        self.found = replace(self.found, notes=[*self.found.notes, *notes], **findings)

    def _note_module(self, module: Submodule) -> None:
        self._note(
            module=module["path"], module_class=module["kind"], module_source=module["source"]
        )

    def _repeat(self) -> None:
        runs = stages.repeat(self.lab)
        judged = [run for run in runs if run.effect is not Effect.UNKNOWN]
        failures = [run for run in runs if run.effect is Effect.FAILS]
        if others := {run.attempt.status.value for run in runs if run not in judged}:
            self._note(f"Some runs failed in another way: {', '.join(sorted(others))}.")
        repeats = (
            "always" if len(failures) == len(runs) else "sometimes" if failures else "not again"
        )
        self._note(repeats=repeats, failed_runs=len(failures), runs=len(runs))
        if not failures:
            self._note("The failure did not come back in new processes with an empty cache.")
            return
        self.survey = failures[0]
        self.lab.allow_for(len(failures) / len(runs))
        self.lab.memory = self.survey.journal.last("memory", self.lab.memory)
        if self.survey.attempt.phase in ("build", "eager"):
            cause = f"eager: {label(self.survey.attempt.message)}"
            self._note(_NO_COMPILER, stage="eager", cause=cause)
            if module := self.survey.journal.last("eager_error"):
                self._note_module(module)

    def _simplify_variant(self) -> None:
        lab, own = self.lab, self.lab.case.variant
        for variant in simpler(own):
            run = lab.test(Trial(variant=variant, watch="survey"))
            way = f"under {variant}" if variant else f"without {own}"
            if run.effect is Effect.FAILS:
                self._note(f"It also fails {way}, which is how it was hunted.")
                lab.turn_to(variant, run.attempt)
                self.survey = run
                return
            result = "passes" if run.effect is Effect.CURED else "fails in another way"
            self._note(f"{way.capitalize()}, the case {result}.")

    def _find_stage(self) -> None:
        stage = stages.find_stage(self.lab, self.survey)
        if stage.name == "dynamo" and self.survey.attempt.phase == "reference":
            self._note("Stage not found: it stops in the float64 run, under any backend.")
            return
        if stage.name is None:
            self._note("Stage not found: with a simpler backend the case fails in another way.")
        self.stage = stage
        self._note(stage=stage.name, direction=stages.find_direction(self.survey))

    def _find_kernel(self) -> None:
        if self.stage.name in ("dynamo", "aot_autograd"):
            self.kernels.graph_is_wrong = True
            self._note("No kernel is at fault: the case fails before any code is generated.")
        elif stages.may_have_used_inductor(self.survey.journal):
            self.kernels = find_kernel(self.lab)
            self._note(*self.kernels.notes)
        else:
            self._note("Kernel not found: Inductor generated no code in this run.")
        if (fault := self.kernels.first) and fault.kernel:
            path = self.evidence / ("kernel.cpp" if fault.language == "cpp" else "kernel.py")
            path.write_text(fault.source, encoding="utf-8")
            self._note(kernel=fault.kernel, kernel_operators=fault.operators)
            self._note(kernel_source=str(path), direction=fault.direction)

    def _find_module(self) -> None:
        modules = {module["path"]: module for module in self.survey.journal.last("modules")}
        base = Trial(backend=self.stage.backend, in_source=self.stage.name == "dynamo")
        search = ModuleSearch(self.lab, list(modules), base)
        try:
            search.run(self.kernels.suspects)
        finally:
            self._note(*search.notes)
            if search.found is not None:
                self._note_module(modules[search.found])

    def _repro_search(self) -> ReproSearch:
        journal, fault = self.survey.journal, self.kernels.first
        return ReproSearch(self.lab, journal, self.stage, self.found.module, fault)

    def _find_repro(self) -> None:
        if moved := dict(self.survey.journal.all("unwatched")).get("graph"):
            raise MovedApiError(moved)
        search = self._repro_search()
        if self.stage.name == "dynamo":
            self._keep_graph("What Dynamo captured of the guilty module.", search.captured_lines())
        for candidate in search.candidates():
            if repro := delivery.deliver(self.lab, candidate.path, candidate.bare, self.evidence):
                self._keep_repro(repro)
                if self.found.kernel is None:
                    self._keep_graph("The smallest graph that was seen to fail.", candidate.graph)
                # A fault in every layer is cured only by leaving out what contains them all.
                if not is_within(self.found.module or "", candidate.module):
                    self._note(f"The repro's lines are all in {candidate.module}.")
                return
        unsaved = (f"Could not save {what}" for what in self.survey.journal.all("unsaved"))
        obstacles = search.obstacles[-_OBSTACLES_TOLD:]
        self._note("Repro not found: no script failed as the case does.", *obstacles, *unsaved)

    def _confirm_kernel(self) -> None:
        fault = self.kernels.first
        if fault is None or fault.script is None:
            return
        path = Path(fault.script)
        bare = path.read_text(encoding="utf-8")
        path.write_text(script.with_imports(bare, self._repro_search().user_modules), "utf-8")
        self.kernel_repro = delivery.deliver(self.lab, path, bare, self.evidence)
        if self.kernel_repro:
            self._note(kernel_repro=str(self.kernel_repro.path))
        else:
            self._note("Run alone in a fresh process, the kernel did not fail.")

    def _keep_repro(self, repro: delivery.Delivered) -> None:
        self.repro_output = repro.output
        self._note(repro=str(repro.path))
        if needs := script.needs(repro.path.read_text(encoding="utf-8")):
            self._note(f"The repro needs more than torch: {', '.join(needs)}.")

    def _keep_graph(self, title: str, text: str | None) -> None:
        if text:
            path = self.evidence / "graph.py"
            path.write_text(f"# {title}\n\n{text.strip()}\n", encoding="utf-8")
            self._note(graph=str(path))

    def _find_setting(self) -> None:
        lab, kernels = self.lab, self.kernels
        operators = kernels.first.suspect_operators if kernels.first else []
        search = SettingSearch(
            lab, self.stage, self.survey.journal, kernels.graph_is_wrong, operators
        )
        setting = None
        try:
            with lab.share(0.85):
                setting = search.find()
            if setting is None:
                self._note("Setting not found: none that was tried cures the case by itself.")
        except OutOfTimeError:
            self._note("A setting: the search ran out of time.")
        self._note(*search.notes)
        if setting is not None:
            self._note(setting=setting.name, workaround=setting.trial.prelude)
            self._try_workaround_on_repro(setting.trial.prelude)
        elif self.found.module:
            trial = switches.exclusion(self.found.module)
            if lab.left > lab.experiment_seconds and lab.test(trial).effect is Effect.CURED:
                self._note(workaround=trial.prelude)

    def _try_workaround_on_repro(self, workaround: str) -> None:
        repro = self.found.repro
        if (
            repro
            and repro != self.found.kernel_repro
            and self.lab.left > self.lab.experiment_seconds
        ):
            passes = delivery.passes_with(self.lab, Path(repro), workaround)
            self._note(f"With the workaround, the repro {'passes' if passes else 'still fails'}.")

    def _cause(self) -> str | None:
        """Made of what does not depend on the model's name, its sizes or the dtype."""
        found, failure = self.found, self.lab.failure
        if found.stage is None:
            return None
        if failure.status is Status.FAIL_TO_RUN:
            return f"{found.stage}: {label(failure.message)}"
        # One option, such as no vectors, can cure unrelated faults in kernels.
        if found.setting and not (found.kernel and found.setting.startswith("option")):
            return f"{found.stage}: {found.setting}"
        if found.module_class is None and (variant := self.lab.case.variant):
            return f"{found.stage}: wrong only under {variant}"
        words = (f"{found.stage}:", found.direction, "kernel" * bool(found.kernel), "of")
        return found.module_class and " ".join(filter(None, (*words, found.module_class)))

    def _write_report(self) -> None:
        lab, path = self.lab, self.evidence / "bug_report.md"
        environment = self._surveyed("environment", {})
        case = replace(self.case, variant=lab.case.variant)  # With the checks that the user had.
        report = bug_report(case, lab.failure, self.found, self.repro_output, environment)
        path.write_text(report, encoding="utf-8", errors="backslashreplace")
        self._note(bug_report=str(path))
