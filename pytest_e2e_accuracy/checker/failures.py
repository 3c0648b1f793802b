"""Turns an exception into a status that says whose fault it is."""

from __future__ import annotations

import traceback

from pytest_e2e_accuracy.attribution import LOST_CARD, OUR_ERROR, PACKAGE, is_ours
from pytest_e2e_accuracy.checker.hardware.sizing import DoesNotFitError
from pytest_e2e_accuracy.checker.hardware.troubles import (
    is_lost_card,
    is_out_of_memory,
    is_the_cards,
)
from pytest_e2e_accuracy.checker.plan import NotApplicableError
from pytest_e2e_accuracy.checker.randomness.tape import ReplayError
from pytest_e2e_accuracy.checker.reference.runs import NoReferenceError
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Attempt, Status
from pytest_e2e_accuracy.suites.workload import UnavailableModelError, UnknownModelError
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError

_STATUS_OF_PHASE = {
    "build": Status.MODEL_FAIL_TO_LOAD,
    "eager": Status.EAGER_FAIL_TO_RUN,
    "compiled": Status.FAIL_TO_RUN,
    "reference": Status.INCONCLUSIVE,
}


class FailedElsewhereError(Exception):
    """In another process, which has already put it into words."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt.message)
        self.attempt = attempt


def failed_attempt(error: BaseException, phase: str) -> Attempt:
    match error:
        case FailedElsewhereError():
            return error.attempt
        case MovedApiError():
            return Attempt(Status.INCONCLUSIVE, str(error), phase=phase)
        case UnavailableModelError() | NotApplicableError():
            return Attempt(Status.SKIPPED, str(error))
        case DoesNotFitError():
            return Attempt(Status.OOM, str(error))
        case UnknownModelError() | InputError():
            return Attempt(Status.MODEL_FAIL_TO_LOAD, str(error), phase=phase)
        case ReplayError():
            message = f"the runs could not be given the same random numbers: {error}"
            return Attempt(Status.INCONCLUSIVE, message, phase=phase)
        case NoReferenceError(__cause__=ReplayError() as cause):
            return failed_attempt(cause, phase)
    lead = ""
    if isinstance(error, NoReferenceError) and error.__cause__ is not None:
        lead, error = "the model does not run in float64: ", error.__cause__
    message = f"{type(error).__name__}: {error}".strip()
    message = "\n".join([message, *getattr(error, "__notes__", ())])
    lead = f"{LOST_CARD}: " if is_lost_card(error) else lead
    if is_out_of_memory(error):
        return Attempt(Status.OOM, message, traceback=_foreign_traceback(error), phase=phase)
    if is_ours(error) and not is_the_cards(error):
        whole = "".join(traceback.format_exception(error))
        return Attempt(Status.CRASH, f"{OUR_ERROR}: {message}", traceback=whole, phase=phase)
    status = _STATUS_OF_PHASE[phase]
    return Attempt(status, lead + message, traceback=_foreign_traceback(error), phase=phase)


def _foreign_traceback(error: BaseException) -> str:
    """Without our own frames, unless they are all there is."""
    summary = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = summary
    while part is not None:
        foreign = [frame for frame in part.stack if not frame.filename.startswith(PACKAGE)]
        part.stack = traceback.StackSummary.from_list(foreign) if foreign else part.stack
        part = part.__cause__ or part.__context__
    return "".join(summary.format())
