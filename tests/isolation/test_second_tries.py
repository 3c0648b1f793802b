"""A failure that may be due to how we share the card gets another try, and says so."""


def test_a_crash_with_parked_weights_is_tried_again_without_parking(bench):
    bench.settings["device"] = "one_card"
    attempt = bench.run("reads_a_parked_weight")
    assert (attempt.status, len(bench.pids("reads_a_parked_weight"))) == ("pass", 2)
    assert "ended in crash with its weights off the card" in attempt.notes[-1]


def test_a_case_that_runs_out_of_memory_alone_is_tried_a_size_smaller(bench):
    bench.settings["device"] = "one_card"
    attempt = bench.run("outgrows_its_estimate")
    assert (attempt.status, len(bench.pids("outgrows_its_estimate"))) == ("pass", 2)
    assert "ended in OOM" in attempt.notes[-1]


def test_any_other_crash_is_final(bench):
    bench.settings["device"] = "one_card"
    assert (bench.run("segfaults").status, len(bench.pids("segfaults"))) == ("crash", 1)
