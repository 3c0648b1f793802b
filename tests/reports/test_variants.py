"""Every report and command keeps variants apart, and says which is which."""

import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

from pytest_e2e_accuracy.reports.incumbent_csv import read_csvs
from pytest_e2e_accuracy.reports.json_file import read_run
from pytest_e2e_accuracy.reports.text import describe, summary
from pytest_e2e_accuracy.result import Status
from tests.reports.samples import attempt, failing, key, result, run

CATEGORY = "huggingface_float16_training"
DDP = {"variant": "ddp"}
PLAIN, DYNAMIC = result("A"), result("A", case={"variant": "dynamic"})
WRONG = failing("A", "rank1:linear.weight.grad", case=DDP)
RUN = run(PLAIN, WRONG, DYNAMIC)


def skipped(model):
    why = "export applies only to inference"
    return result(model, attempt(status=Status.SKIPPED, message=why), case={"variant": "export"})


def test_merge_and_the_summary_give_each_variants_tally(command):
    other = run(WRONG, lost=[f"{CATEGORY}_ddp_static_graph::A"])
    merged = command("merge a.json b.json -o all.json", a=run(PLAIN, DYNAMIC), b=other)
    assert {r.case for r in read_run(Path("all.json")).results} == {r.case for r in RUN.results}
    report = command("report all.json")
    for done in (merged, report):
        assert done.rows("Variants")[1:] == [
            "none 1 case: 1 passed",
            "ddp 1 case: 1 failed",
            "ddp_static_graph 1 case: 1 lost",
            "dynamic 1 case: 1 passed",
        ]
    assert "worst rank1:linear.weight.grad" in report.rows(f"Failed in {CATEGORY}_ddp")[1]
    assert not command("report a.json", a=run(PLAIN)).rows("Variants")


def test_junit_csv_markdown_and_annotations(command):
    options = "--junit r.xml --csv csv --markdown --github-annotations"
    done = command(f"report r.json {options}", r=RUN)
    assert [
        (e.get("classname"), e.find(".//*[@name='variant']").get("value"), e[-1].tag)
        for e in ET.parse("r.xml").iter("testcase")
    ] == [
        (CATEGORY, "none", "system-out"),
        (f"{CATEGORY}_ddp", "ddp", "failure"),
        (f"{CATEGORY}_dynamic", "dynamic", "system-out"),
    ]
    statuses = {r.case.id: r.status for r in read_csvs(Path("csv")).results}
    assert statuses == {r.case.id: r.status for r in RUN.results}
    assert f"### Failed in {CATEGORY}_ddp\n" in done.out
    assert "--e2e-variant=ddp" in done.out
    [annotation] = done.err.splitlines()
    assert annotation.startswith(f"::error title={CATEGORY}_ddp%3A%3AA::A float16 training ddp ")


def test_compare(command):
    old = run(PLAIN, result("A", case=DDP | {"ranks": 4}), DYNAMIC)
    done = command("compare old.json new.json", old=old, new=RUN)
    assert done.rows("Regressions by failing key")[1:] == ["rank1:linear.weight.grad 1 A (ddp)"]
    assert done.rows("Status")[2:] == [f"{CATEGORY}_ddp A pass fail_accuracy"]
    assert "ranks differs in 1 case: 4 in old.json, 2 in new.json" in done.out


def test_history(command):
    first = run(PLAIN, result("A", case=DDP), started="2026-03-01T01:00:00Z")
    done = command("history .", a=first, b=run(PLAIN, WRONG, started="2026-03-02T01:00:00Z"))
    assert [row.split(",")[0] for row in done.rows("Rates")[1:]] == [
        f"{CATEGORY}_ddp::A 1 of 2",
        f"{CATEGORY}::A 0 of 2",
    ]


def test_skips_and_proofs_of_effect_take_no_more_room_as_the_models_grow(command):
    def lengths(models):
        proofs = (attempt(key("y"), notes=(f"split into {n} graphs",)) for n in range(models))
        results = [result(f"M{n}", proof, case=DDP) for n, proof in enumerate(proofs)]
        saved = run(*results, *(skipped(f"M{n}") for n in range(models)), started="2026-03-01")
        lines = ("report r.json", "compare r.json r.json", "merge r.json -o r.json")
        return [len(command(line, r=saved).out.splitlines()) for line in lines]

    assert lengths(2) == lengths(40)
    done = command("report r.json")
    assert (
        done.rows("Skipped")[1]
        == "40 M0, M1, M10 and 37 more export export applies only to inference"
    )
    assert done.rows("Notes")[1].endswith("ddp split into 0 graphs (and 39 more like it)")


def test_a_merge_of_nothing_but_skips_is_not_green(command):
    assert command("merge a.json -o all.json", a=run(skipped("A"))).code == 1


@pytest.mark.parametrize(
    ("variant", "suspect"), [("cudagraphs", "state left"), ("dynamic", "a size that was compiled")]
)
def test_a_later_call_is_not_called_the_second(variant, suspect):
    findings = key("logits", 0.4, call=4), key("loss", 0.1, call=5)
    failure = result("A", attempt(*findings), case={"variant": variant})
    text, closing = describe(failure), "\n".join(summary(run(failure)))
    assert f"The first 3 calls were right and call 4 was not: look for {suspect}" in text
    assert "call 5" in text
    assert "from call 4 on" in closing
    assert "second" not in text + closing


@pytest.mark.parametrize(("gradient", "blamed"), [(1e-4, True), (0.4, False)])
def test_the_optimizer_is_blamed_only_if_the_gradients_are_right(gradient, blamed):
    step = key("w.updated", 0.4, kind="update"), key("w.exp_avg", 0.4, kind="optimizer_state")
    ran = attempt(key("logits"), key("w.grad", gradient), *step)
    text = describe(result("A", ran, case={"variant": "optimizer"}))
    assert ("the fault is in the optimizer's step" in text) is blamed


def test_the_devices_eager_run_is_not_called_compiled():
    settings = {"variant": "eager_device", "device": "xpu:1"}
    wrong = describe(failing("A", case=settings))
    crash = describe(result("A", attempt(status=Status.CRASH, phase="compiled"), case=settings))
    assert wrong.splitlines()[2] == "  key     xpu eager  cpu eager  allowed"
    assert "It stopped in the xpu eager phase." in crash
    assert "compiled" not in wrong + crash
    assert "inductor" not in wrong + crash


@pytest.mark.parametrize(
    ("start", "variant"),
    [
        ("inductor_no_cudagraphs", ""),
        ("inductor_with_cudagraphs", "cudagraphs"),
        ("inductor_cpp_wrapper", "cpp_wrapper"),
        ("aot_inductor", "aot_inductor"),
    ],
)
def test_the_variant_in_the_name_of_an_incumbents_csv(tmp_path, start, variant):
    path = tmp_path / f"{start}_timm_models_bfloat16_inference_cuda_accuracy.csv"
    path.write_text("dev,name,batch_size,accuracy\ncuda,a,8,pass\n")
    [case] = (found.case for found in read_csvs(path).results)
    assert (case.suite, case.backend, case.variant) == ("timm_models", "inductor", variant)
