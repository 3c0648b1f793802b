import pytest

from pytest_e2e_accuracy.reports.speed import core_use, progress

NIGHT = {"cores": 16, "workers": 18, "start_up": 20, "seconds": 100, "has_card": True}


def test_progress_says_what_cases_wait_for():
    assert progress(5, 16, 116, 400, {"card memory": 3, "host memory": 1}) == (
        "5 of 116 done, 12 running, 3 waiting for card memory, 1 waiting for host memory, "
        "about 7 min left"
    )


@pytest.mark.parametrize(
    ("figures", "line"),
    [
        ({"busy": 1580}, "99% of 16 busy after 20 s of start-up; only more cores would help"),
        ({"idle": {"card memory": 700}}, "44% idle waiting for card memory: --e2e-size=shallow"),
        ({"idle": {"card memory": 700}, "card_is_capped": True}, "a higher --e2e-card-memory"),
        ({"idle": {"a seat on a card": 700}}, "a higher --e2e-cases-per-card"),
        ({"unasked": 800, "workers": 8}, "50% idle without a worker: more cases, or -n 16"),
        ({"unasked": 800, "longest": ("A", 50)}, "50% idle with no case left for them: more"),
        ({"unasked": 800, "longest": ("A", 95)}, "left for them, as A alone takes 2 min: more"),
        ({}, "50% idle while cases waited for the card's kernels"),
    ],
)
def test_the_closing_line_names_the_largest_loss_and_its_remedy(figures, line):
    assert line in core_use(**{**NIGHT, "busy": 800, "idle": {}, "unasked": 0, **figures})
