"""Whole hunts for bugs that torch really has. The benchmark runs all six under Inductor."""

from pathlib import Path


def test_a_fusion_pattern_is_named_with_a_workaround_and_the_smallest_graph(triage_bug):
    found = triage_bug("attn_softmax_axis", "inference")
    assert (found.stage, found.direction, found.module) == ("inductor", "forward", "attn")
    assert found.setting.startswith("pattern _sfdp_pattern_")
    assert found.cause == f"inductor: {found.setting}"
    assert "With the workaround, the repro passes." in found.notes
    assert found.kernel is None
    assert any(note.startswith("No kernel is at fault") for note in found.notes)
    before, after = Path(found.graph).read_text().split("after Inductor's passes")
    assert "softmax" in before
    assert "linear" not in before
    assert "scaled_dot_product" in after


def test_a_crash_is_traced_to_the_kernel_that_writes_past_its_buffer(triage_bug):
    found = triage_bug("crash_tiled_tail_store", "inference")
    assert (found.stage, found.module) == ("inductor", "mixer")
    assert found.kernel.startswith("cpp_fused")
    assert any("writes past the end" in note for note in found.notes)
    assert found.kernel_repro not in (None, found.repro)
    assert "With the workaround, the repro passes." in found.notes


def test_the_layer_with_the_wrong_gradients_is_not_blamed(triage_bug):
    found = triage_bug("buffer_read_after_update_grad", "training")
    assert (found.stage, found.direction, found.module) == ("aot_autograd", "backward", "scaler")
    assert found.module_class == "RunningScale"
    file, line = found.module_source.rsplit(":", 1)
    assert "def forward" in Path(file).read_text().splitlines()[int(line) - 1]
    assert "lerp_" in Path(found.graph).read_text()
    assert found.repro


def test_a_dynamo_bug_gets_a_repro_with_the_users_source(triage_bug, python):
    found = triage_bug("func_grad_custom_backward", "inference")
    assert (found.stage, found.module) == ("dynamo", "force")
    script = Path(found.repro).read_text()
    assert "class CappedSpring" in script
    assert "sys.path" not in script
    # As if the bug were mended: the guilty function is left to eager.
    fix = "RestoringForce.forward = torch.compiler.disable(RestoringForce.forward)"
    mended = script.replace("class Repro:", f"{fix}\nclass Repro:")
    Path(found.repro).write_text(mended)
    assert python(found.repro).returncode == 0
