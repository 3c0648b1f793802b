import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.expectations import Expectations
from tests.selection.samples import SUITE, case
from tests.selection.saved_forms import damaged, letter_cases, saved, seeded, with_filler

YAML = """\
detectors: &detectors
  - Detector
skip:
  all:
    - org/Broken-1.5
    - ~
  device:
    xpu:
      - *detectors
    cuda: []
  test:
    training:
      - Solver
  freezing:
    cpu:
      - Folded
only_inference:
  - Decoder
only_training:
  - *detectors
only_fp32:
  - Fourier
tolerance:
  higher:
    - Noisy
accuracy:
  skip:
    large_models:
      - Huge
"""
SKIPPED = [
    case("org/Broken-1.5"),
    case("Detector", device="xpu:0"),
    case("Detector", mode="inference"),
    case("Solver"),
    case("Folded", variant="freezing"),
    case("Decoder"),
    case("Fourier", dtype="amp_bf16"),
]
KEPT = [
    *map(case, ["Detector", "Folded", "Fourier", "Noisy", "Huge", "~"]),
    case("Solver", mode="inference"),
    case("Decoder", mode="inference"),
]


@pytest.fixture
def load(tmp_path):
    def load(content, copies=1):
        path = tmp_path / "zoo.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Expectations.load(SUITE, rules=[path] * copies)

    return load


@seeded
@given(letter_cases, st.sampled_from(["  ", "\t"]), st.data())
def test_skips_and_limits_however_saved(load, recase, indent, data):
    lines = recase(YAML).replace("  ", indent).splitlines()
    expectations = load(data.draw(saved(data.draw(with_filler(lines)))))
    assert [c for c in SKIPPED + KEPT if expectations.for_case(c, {}).skip] == SKIPPED


def test_what_is_ignored_is_said_once(load):
    expectations = load(YAML, copies=2)
    tolerance, others = expectations.notices
    assert "Tolerance buckets" in tolerance
    assert others.endswith("do not apply here: detectors, accuracy")
    assert expectations.for_case(case("Solver"), {}).reason == "skip.test.training in zoo.yaml"


def test_a_repeated_section_loses_nothing(load):
    expectations = load("skip:\n  all: [A]\nskip:\n  all: [B]\n")
    assert all(expectations.for_case(case(model), {}).skip for model in "AB")


def test_aliases_are_not_multiplied_out(load):
    levels = [f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]" for n in range(40)]
    text = "\n".join(["l0: &l0 [A, *l0]", *levels, "only_fp32: *l40"])
    assert [rule.where["model"] for rule in load(text).user_rules] == [("A",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("skip:\n  all:\n    A\n    B\n", "yaml:3: expected a list of models"),
        ("skip:\n  - A\n", "yaml:2: expected sections"),
        ("only_fp32:\n  A: 2\n", "yaml:2: expected a list of models"),
        ("skip:\n  all: *absent\n", "yaml:2: not YAML"),
        ("a: " + "[" * 1000, "yaml:1: nested deeper than the limit of 20"),
        ("", "empty"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_errors(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@seeded
@given(damaged(YAML))
def test_a_damaged_file_never_skips_every_model(load, content):
    try:
        expectations = load(content)
    except InputError:
        return
    assert not expectations.for_case(case("Unlisted"), {}).skip
