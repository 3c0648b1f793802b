"""Against a small checkout written here, which behaves as the real one does."""

import sys
from dataclasses import replace

import pytest
import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.suites import torchbench
from pytest_e2e_accuracy.suites.workload import UnavailableModelError, UnknownModelError

MODEL = """
import torch

class Model:
    def __init__(self, test, device, batch_size):
        if test == "eval":
            raise NotImplementedError("it only trains")
        torch.manual_seed(1337)
        torch.manual_seed = lambda seed: None
        self.batch = torch.randn(batch_size, 3, device=device)

    def get_module(self):
        return torch.nn.LayerNorm(3), [self.batch]
"""


@pytest.fixture
def case(tmp_path, monkeypatch):
    folder = tmp_path / "torchbenchmark" / "models" / "normal"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text(MODEL)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Case("torchbench", "normal", device="cpu", torchbench=str(tmp_path))
    for name in [name for name in sys.modules if name.startswith("torchbenchmark")]:
        del sys.modules[name]


def test_a_model_comes_with_its_inputs_and_leaves_seeding_intact(case):
    manual_seed = torch.manual_seed
    first, second = torchbench.build(case), torchbench.build(replace(case, seed=1, batch_size=7))
    assert torch.manual_seed is manual_seed
    assert [workload.inputs[0].shape for workload in (first, second)] == [(4, 3), (7, 3)]
    assert not torch.equal(first.module.bias, second.module.bias)


def test_a_mode_that_the_model_lacks_is_unavailable(case):
    with pytest.raises(UnavailableModelError, match="it only trains"):
        torchbench.build(replace(case, mode="inference"))


def test_a_typo_gets_the_nearest_name(case):
    with pytest.raises(UnknownModelError, match="did you mean 'normal'"):
        torchbench.build(replace(case, model="norml"))


@pytest.mark.parametrize("path", ["", "elsewhere"])
def test_without_a_checkout_the_error_says_how_to_get_one(case, path):
    with pytest.raises(InputError, match=r"git clone .*--e2e-torchbench=PATH"):
        torchbench.validate(replace(case, torchbench=path))
