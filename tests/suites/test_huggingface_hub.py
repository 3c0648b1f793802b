import http.server
import json
import threading
from dataclasses import replace

import pytest
import torch
import transformers
from huggingface_hub import constants

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.suites import huggingface
from pytest_e2e_accuracy.suites.workload import UnknownModelError


def build(model, **settings):
    case = Case("huggingface", str(model), size="full", device="cpu")
    return huggingface.build(replace(case, **settings))


@pytest.fixture
def saved(tmp_path):
    config = transformers.GPT2Config(n_layer=3, n_embd=32, n_head=2, n_positions=40, vocab_size=99)
    model = transformers.GPT2LMHeadModel(config).half()
    model.save_pretrained(tmp_path)
    return model.float()


def test_a_folder_gives_its_config_and_on_request_its_weights(saved, tmp_path):
    random, real = build(tmp_path), build(tmp_path, pretrained=True)
    assert type(random.module) is transformers.GPT2LMHeadModel
    assert random.inputs["input_ids"].shape == (2, 40)
    assert random.module.dtype == torch.float32
    assert not torch.equal(random.module.lm_head.weight, saved.lm_head.weight)
    torch.testing.assert_close(real.module.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_shallow_pretrained_weights_are_the_first_layers(saved, tmp_path):
    layers = build(tmp_path, pretrained=True, size="shallow").module.transformer.h
    torch.testing.assert_close(layers.state_dict(), saved.transformer.h[:2].state_dict())


def test_pretrained_weights_need_a_source_and_the_full_width():
    with pytest.raises(UnknownModelError, match="needs a hub id or folder"):
        build("BertForMaskedLM", pretrained=True)
    with pytest.raises(InputError, match="--e2e-size=full"):
        build("distilbert/distilgpt2", pretrained=True, size="tiny")


def test_remote_code_is_never_run(saved, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert type(build(tmp_path, pretrained=True).module) is transformers.GPT2LMHeadModel
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(UnknownModelError, match="needs code from its repository"):
        build(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no config.json"),
        ("{", "not a valid JSON"),
        ('{"model_type": "of_tomorrow"}', "model_type 'of_tomorrow', unknown to transformers"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(UnknownModelError, match=message):
        build(tmp_path)


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(UnknownModelError, match="there is no folder"):
        build(tmp_path / "absent")


class RefusingHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.fixture
def refusing_hub(monkeypatch, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield
        server.shutdown()


@pytest.mark.usefixtures("refusing_hub")
def test_a_gated_or_missing_model_is_explained():
    with pytest.raises(UnknownModelError, match=r"it is gated.*HF_TOKEN"):
        build("someone/gated")
    with pytest.raises(UnknownModelError, match="the hub has no such model"):
        build("someone/missing")


@pytest.mark.thorough
def test_distilgpt2_from_the_hub_knows_english():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("the hub cannot be reached")
    model = build("distilbert/distilgpt2", pretrained=True).module.eval()
    logits = model(**tokenizer("one, two, three, four,", return_tensors="pt")).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == " five"


@pytest.mark.parametrize(
    ("labels", "problem"), [(1, None), (3, None), (3, "multi_label_classification")]
)
def test_a_classifier_gets_its_kind_of_labels_and_keeps_its_config(tmp_path, labels, problem):
    transformers.BertConfig(
        architectures=["BertForSequenceClassification"], num_labels=labels, problem_type=problem
    ).save_pretrained(tmp_path)
    workload = build(tmp_path, size="tiny")
    before = workload.module.config.to_dict()
    assert workload.module(**workload.inputs).loss > 0
    assert workload.module.config.to_dict() == before
