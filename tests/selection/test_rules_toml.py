import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Attempt, Place, Proof, Status
from pytest_e2e_accuracy.selection.expectations import Expectations
from pytest_e2e_accuracy.selection.rules.from_toml import read_toml_rules
from pytest_e2e_accuracy.selection.rules.rule import Expect
from pytest_e2e_accuracy.selection.suites import known_names, resolve_suite, shipped_suites
from tests.selection.samples import attempt, case
from tests.selection.saved_forms import damaged, letter_cases, saved, seeded, with_filler

SKIP = '[[rule]]\nexpect = "skip"\nreason = "why"\n'
FAILURE = '[[rule]]\nexpect = "failure"\nreason = "why"\n'


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "rules.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_toml_rules(path)

    return read


@pytest.mark.parametrize(
    ("line", "matching", "other"),
    [
        ('model = "net"', {}, {"model": "Net2"}),
        ('model = ["A", "Bert*"]', {"model": "BertLM"}, {"model": "AlbertLM"}),
        ('dtype = "float16"', {"dtype": "float16"}, {"dtype": "bfloat16"}),
        ('mode = "inference"', {"mode": "inference"}, {}),
        ('device = "cuda"', {"device": "cuda:1"}, {}),
        ('device = "cuda:1"', {"device": "cuda:1"}, {"device": "cuda:0"}),
        ('backend = "inductor"', {}, {"backend": "aot_eager"}),
        ('size = "tiny"', {"size": "tiny"}, {"size": "full"}),
        ('variant = "ddp"', {"variant": "ddp"}, {}),
        ('variant = "none"', {}, {"variant": "ddp"}),
        ('suite = "zoo"', {}, {"suite": "farm"}),
        ('model = "Net"\nmode = "training"', {}, {"mode": "inference"}),
    ],
)
def test_selectors(read, line, matching, other):
    [rule] = read(SKIP + line)
    assert rule.applies_to(case(**matching), {})
    assert not rule.applies_to(case(**other), {})


@pytest.mark.parametrize(
    ("wanted", "installed", "applies"),
    [
        (">=2.11,<2.13", "2.12.1+cpu", True),
        (">=2.11,<2.13", "2.11.0a0+git1234", True),
        (">=2.11,<2.13", "2.13.0.dev20260101", False),
        ("==2.12.*", "2.12.0rc1", True),
        ("==2.13.0a0+git1234", "2.13.0a0+git1234", True),
        ("==2.13.0a0+git1234", "2.13.0a0+git5678", False),
        ("<2.13", "unknown", False),
        ("<2.13", None, False),
    ],
)
def test_versions(read, wanted, installed, applies):
    [rule] = read(SKIP + f'versions = {{ Torch = "{wanted}" }}')
    assert rule.applies_to(case(), {"torch": installed} if installed else {}) is applies


def test_keys_must_cover_every_failing_key(read):
    [rule] = read(FAILURE + 'status = "fail_accuracy"\nkeys = ["output[0]", "block[1].*.grad"]')
    assert rule.covers(attempt("fail_accuracy", "output[0]"))
    assert rule.covers(attempt("fail_accuracy", "output[0]", "block[1].bias.grad"))
    assert not rule.covers(attempt("fail_accuracy", "output[0]", "loss"))
    assert not rule.covers(attempt("fail_accuracy", "block1.bias.grad"))
    assert not rule.covers(attempt("fail_accuracy"))
    proof = Proof(places=(Place("kernel", "backward"),))
    assert rule.covers(attempt("fail_accuracy", "output[0]", proof=proof))
    assert not rule.covers(attempt("fail_accuracy", proof=proof))
    assert not rule.covers(attempt("eager_two_runs_differ", "output[0]"))


def test_a_message_narrows_a_failure(read):
    [rule] = read(FAILURE + "status = ['crash', 'oom']\nmessage = 'SIG(SEGV|BUS)'")
    assert rule.covers(attempt("crash", message="killed by SIGSEGV"))
    assert not rule.covers(attempt("crash", message="killed by SIGABRT"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SKIP + SKIP + 'dtpye = "float16"', "toml:4: rule 2: unknown key 'dtpye'.*mean 'dtype'"),
        (SKIP + 'dtype = "float61"', "did you mean 'float16'"),
        (SKIP + 'size = "auto"', "unknown size"),
        (SKIP + "model = []", "not empty"),
        (SKIP + 'model = "a, b"', "go in a list"),
        (SKIP + 'model = "a"\nModel = "b"', "given twice"),
        (SKIP + 'status = "crash"', 'only with expect = "failure"'),
        (SKIP + 'versions = { torch = "2.11" }', "not a range of torch versions"),
        (SKIP + "model = \u201cNet\u201d", "toml:4: not TOML.*straight quotes"),
        (SKIP + "model = Net", "toml:4: not TOML"),
        (SKIP + "model = " + "[" * 3000, "nested too deeply"),
        (SKIP + "a." * 3000 + "a = 1", "toml:4: nested too deeply"),
        (SKIP.replace("why", " "), "'reason' must be text"),
        (SKIP.replace("[[rule]]", "[rule]"), "double brackets"),
        (SKIP.replace("rule", "rules"), "did you mean 'rule'"),
        (SKIP.replace("skip", "flaky") + "reruns = 0", "from 1 to 100"),
        (FAILURE, "'status' is missing"),
        (FAILURE + 'status = "pass"', "unknown status"),
        (FAILURE + 'status = "crash"\nkeys = "loss"', "have 'keys'"),
        (FAILURE + 'status = "crash"\nmessage = "("', "not a regular expression"),
        (FAILURE + 'status = "fail_accuracy"\nmessage = "x"', "no message to match"),
        ("#\n" * 2**20, "limit of 1 MiB"),
    ],
    ids=lambda value: value[-24:],
)
def test_mistakes_are_errors(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@seeded
@given(letter_cases, st.sampled_from(["", " ", "\t", "\u00a0"]), st.sampled_from("'\""), st.data())
def test_the_same_rule_however_saved(read, recase, gap, quote, data):
    pairs = {"expect": "failure", "model": "Net", "dtype": "amp_fp16", "status": "OOM"}
    lines = [
        f"{gap}{key}{gap}={gap}{quote}{gap}{value}{quote}{gap}" for key, value in pairs.items()
    ]
    lines = [*map(recase, ["[[rule]]", *lines]), 'reason = "tea"']
    [rule] = read(data.draw(saved(data.draw(with_filler(lines)))))
    assert (rule.expect, rule.reason, rule.statuses) == (Expect.FAILURE, "tea", ("OOM",))
    assert rule.applies_to(case(dtype="amp_fp16"), {})
    assert not rule.applies_to(case(), {})


@seeded
@given(damaged(FAILURE + 'status = ["crash"]\nmessage = "a+"\nversions = { torch = "<3" }\n'))
def test_a_damaged_file_gives_whole_rules_or_an_input_error(read, content):
    try:
        rules = read(content)
    except InputError:
        return
    assert all(rule.reason and rule.statuses for rule in rules)


def test_a_misspelt_model_is_noticed(tmp_path):
    (path := tmp_path / "rules.toml").write_text(SKIP + 'model = ["AlbertForMaskedML", "org/x"]')
    [notice] = Expectations.load(resolve_suite("huggingface"), rules=[path]).notices
    assert "did you mean 'AlbertForMaskedLM'" in notice


@pytest.mark.parametrize("suite", shipped_suites(), ids=lambda suite: suite.name)
def test_shipped_rules_name_listed_models(suite):
    rules = Expectations.load(suite).suite_rules
    models = {name for rule in rules for name in rule.where.get("model", ()) if "*" not in name}
    assert models <= set(known_names(suite))


@pytest.mark.parametrize(("device", "is_expected"), [("cuda", True), ("cpu", False)])
def test_fnet_is_expected_to_fail_under_autocast_only_on_cuda(device, is_expected):
    fnet = case("GoogleFnet", suite="huggingface", dtype="amp_fp16", device=device)
    message = "RuntimeError: cuFFT only supports dimensions whose sizes are powers of two when"
    expectation = Expectations.load(resolve_suite("huggingface")).for_case(fnet, {})
    assert expectation.expects(Attempt(Status.EAGER_FAIL_TO_RUN, message)) == is_expected


def test_the_shipped_flaky_marks_are_for_training_on_an_xpu():
    expectations = Expectations.load(resolve_suite("huggingface"))
    [mark] = [rule for rule in expectations.suite_rules if "Intel GPUs" in rule.reason]
    assert len(mark.where["model"]) == 10
    places = ("training", "xpu:1", 2), ("inference", "xpu", 0), ("training", "cuda", 0)
    for mode, device, reruns in places:
        xlnet = case("XLNetLMHeadModel", suite="huggingface", mode=mode, device=device)
        assert expectations.for_case(xlnet, {}).reruns == reruns
