"""Repros of what one call's numbers cannot show."""

from pathlib import Path

import pytest

from pytest_e2e_accuracy.torch_compat.generated import GeneratedCode
from tests.triage.cases import case_of

BACKENDS = "tests.triage.faults.backends"


@pytest.mark.parametrize(
    ("model", "mode", "variant", "fault", "complaint"),
    [
        pytest.param(
            "silu", "inference", "", "keeps_weights", "output", marks=pytest.mark.thorough
        ),
        ("silu", "training", "", "clears_gradients", ".grad in call 3"),
        pytest.param(
            "silu",
            "inference",
            "",
            "reuses_its_output",
            "output in call 1, read again",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "rated",
            "inference",
            "edges",
            "takes_any_label",
            "input.1 plus 1 raises",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "rated",
            "inference",
            "",
            "counts_double",
            "state.liked in call 1",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_it_fails_under_the_faulty_backend_alone(
    triage, python, model, mode, variant, fault, complaint
):
    found = triage(case_of(model, mode, backend=f"{BACKENDS}:{fault}", variant=variant))
    assert complaint in Path(found.bug_report).read_text().partition("Wrong: ")[2]
    repro = Path(found.repro)
    assert "pytest_e2e_accuracy" not in repro.read_text()
    repro.write_text(repro.read_text().replace("backend=self.BACKEND", "backend='eager'"))
    assert python(repro).returncode == 0


def test_inputs_that_overlap_still_do_in_the_repro_of_an_exception(triage, python):
    found = triage(case_of("overlapping", "training", backend=f"{BACKENDS}:refuses_overlap"))
    assert "the inputs overlap" in python(Path(found.repro)).stderr


def test_a_result_that_a_kernel_never_stores_is_not_held_against_it():
    source = """extern "C" void kernel(float* in_out_ptr0, float* in_out_ptr1) {
        auto tmp0 = at::vec::Vectorized<float>::loadu(in_out_ptr0 + x0, 8);
        auto tmp1 = in_out_ptr1[x0];
        in_out_ptr1[x0] = tmp0 + tmp1;
    }"""
    code = GeneratedCode(f"fused = async_compile.cpp_pybinding([], {source!r})")
    assert [each.is_only_loaded for each in code.kernels["fused"].parameters] == [True, False]
