from pathlib import Path

from pytest_e2e_accuracy.case import Case

MODELS = Path(__file__).with_name("models")
BUILDER = "pytest_e2e_accuracy.suites.python_file"


def case_of(model, mode="inference", source=MODELS, **settings):
    return Case(
        "s", model, mode=mode, source=str(source), builder=BUILDER, device="cpu", **settings
    )
