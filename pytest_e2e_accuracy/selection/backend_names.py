"""The backend that a case really runs on, as rules and reports name it."""

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.variants import VARIANTS

NO_BACKEND = "none"


def backend_of(case: Case) -> str:
    variant = VARIANTS.get(case.variant)  # Saved results may name one that this version lacks.
    return NO_BACKEND if variant and not variant.uses_backend else case.backend
