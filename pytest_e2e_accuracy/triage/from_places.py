"""What the check's own places tell, where the hunt's experiments cannot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_e2e_accuracy.reports.phrases import some
from pytest_e2e_accuracy.result import Place, Triage
from pytest_e2e_accuracy.triage.model_map import Submodule

_NOTHING_TO_FOLLOW = (
    "No key fails end to end, so no experiment can follow this fault. These answers are the "
    "check's own: triage did not repeat the case, and looked for no setting or repro."
)
_WHICH_STAGE = (
    "The final graph is wrong, through Dynamo, AOTAutograd or one of the compiler's passes."
)


def without_a_hunt(place: Place) -> Triage:
    is_kernel = place.part == "kernel"
    stage = "inductor" if is_kernel else "graph"
    # By its operators, as those do not depend on the model's names.
    operators = some(sorted(place.operators), 3)
    return Triage(
        stage=stage,
        direction=place.direction,
        module=place.module or None,
        kernel=place.kernel or None,
        kernel_operators=list(place.operators),
        cause=f"{stage}: {place.direction}{' kernel' * is_kernel} of {operators}"
        if operators
        else None,
        notes=[_NOTHING_TO_FOLLOW, *[_WHICH_STAGE] * (not is_kernel)],
    )


def filled_in(found: Triage, places: Sequence[Place], modules: Sequence[Submodule]) -> Triage:
    """`found`, with the kernel and the module that it lacks."""
    taken = []
    if found.kernel is None and (place := next((p for p in places if p.kernel), None)):
        found = replace(found, kernel=place.kernel, kernel_operators=list(place.operators))
        found = replace(found, direction=found.direction or place.direction)
        taken.append("kernel")
    if found.module is None and (path := next((p.module for p in places if p.module), None)):
        found = replace(found, module=path)
        if module := next((module for module in modules if module["path"] == path), None):
            found = replace(found, module_class=module["kind"], module_source=module["source"])
        taken.append("module")
    if not taken:
        return found
    note = f"Named by the check itself, and by no experiment: the {' and the '.join(taken)}."
    return replace(found, notes=[*found.notes, note])
