import torch
from torch import nn

from pytest_e2e_accuracy.suites import weights


def test_only_constant_parameters_get_noise():
    module = nn.Sequential(nn.Linear(4, 1000), nn.LayerNorm(1000))
    drawn = module[0].weight.clone()
    weights.add_noise_to_constants(module)
    assert torch.equal(module[0].weight, drawn)
    assert 0.08 < module[1].bias.std() < 0.12
    assert 0.98 < module[1].weight.mean() < 1.02


def test_an_amplifying_layer_is_scaled_down():
    layer, batch = nn.Linear(100, 100), torch.randn(64, 100)
    nn.init.normal_(layer.weight)
    weights.randomise(layer, lambda: layer(batch))
    assert 0.9 < layer(batch).std() < 1.1


def test_a_deep_network_keeps_its_signal_in_inference():
    blocks = [(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(20)]
    module = nn.Sequential(*(layer for block in blocks for layer in block)).eval()
    first, second = torch.randn(2, 4, 8, 6, 6)
    assert (module(first) - module(second)).abs().max() < 1e-5
    weights.randomise(module, lambda: module(first))
    assert 0.01 < (module(first) - module(second)).abs().max() < 100


def test_trained_statistics_are_kept():
    norm = nn.BatchNorm1d(3)
    norm.running_var.fill_(2)
    weights.settle_batch_norms(norm, lambda: norm(torch.randn(9, 3)))
    assert norm.running_var.tolist() == [2, 2, 2]
