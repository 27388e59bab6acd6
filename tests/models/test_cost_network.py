"""Counting PyTorch networks, against the formulas, torchvision and PyTorch's own counter."""

import copy

import pytest
import torch
import torchvision
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from convserve_models.cost.network import count_network, write_layers
from convserve_models.errors import ModelError
from convserve_models.inspect import inspect_model
from convserve_models.zoo import ZOO
from convserve_models.zoo.networks import build_network


def totals(account):
    return sum(x.parameters for x in account.layers), sum(x.multiply_adds for x in account.layers)


def pytorch_totals(network, input_shape):
    height, width, channels = input_shape
    image = torch.zeros(1, channels, height, width, device=next(network.parameters()).device)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        network.eval()(image)
    return sum(p.numel() for p in network.parameters()), counter.get_total_flops() // 2


@pytest.mark.parametrize(("height", "width"), [(1000, 1000), (4000, 3000)])
def test_ten_filters_have_280_parameters_at_any_size(height, width):
    (layer,) = count_network(nn.Conv2d(3, 10, 3, device="meta"), (height, width, 3)).layers
    assert layer.parameters == 280
    assert layer.multiply_adds == (height - 2) * (width - 2) * 3 * 3 * 3 * 10


def test_39x39x3_becomes_1960_values():
    network = nn.Sequential(
        nn.Conv2d(3, 10, 3), nn.Conv2d(10, 20, 5, 2), nn.Conv2d(20, 40, 5, 2), nn.Flatten()
    )
    shapes = [layer.output_shape for layer in count_network(network, (39, 39, 3)).layers]
    assert shapes == [(37, 37, 10), (17, 17, 20), (7, 7, 40), (1960,)]


@given(
    sides=st.tuples(st.integers(1, 5000), st.integers(1, 5000)),
    f=st.integers(1, 11),
    s=st.integers(1, 4),
    p=st.integers(0, 5),
    groups=st.integers(1, 4),
    widths=st.tuples(st.integers(1, 8), st.integers(1, 8)),
)
def test_a_convolution_follows_the_formulas(sides, f, s, p, groups, widths):
    assume(min(sides) + 2 * p >= f)
    channels, filters = (groups * width for width in widths)
    network = nn.Conv2d(channels, filters, f, s, p, groups=groups, device="meta")
    (layer,) = count_network(network, (*sides, channels)).layers
    height, width = ((n + 2 * p - f) // s + 1 for n in sides)
    assert layer.output_shape == (height, width, filters)
    assert layer.parameters == (f * f * channels // groups + 1) * filters
    assert layer.multiply_adds == height * width * f * f * channels * filters // groups
    window = layer.window
    assert (window.filter, window.stride, window.padding) == ((f, f), (s, s), (p, p, p, p))


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_agrees_with_pytorch_s_counter(name):
    report = inspect_model(name)
    with torch.device("meta"):
        network = build_network(ZOO[name], len(ZOO[name].labels))
    expected = pytorch_totals(network, ZOO[name].preprocessing.shape)
    assert (report.parameters, report.multiply_adds) == totals(report) == expected


@pytest.mark.parametrize(
    ("name", "billions", "digits"),
    [("vgg16", 15.47, 2), ("alexnet", 0.714, 3), ("resnet50", 4.089, 3)],
)
def test_published_multiply_adds(name, billions, digits):
    assert round(inspect_model(name).multiply_adds / 1e9, digits) == billions


def test_most_of_vgg16_is_its_first_dense_layer():
    report = inspect_model("vgg16")
    first = next(layer for layer in report.layers if layer.kind == "dense")
    assert (first.parameters, report.parameters) == (102_764_544, 138_357_544)


def test_mobilenet_v2():
    with torch.device("meta"):
        network = torchvision.models.mobilenet_v2()
    parameters, multiply_adds = totals(count_network(network, (224, 224, 3)))
    assert (parameters, round(multiply_adds / 1e9, 3)) == (3_504_872, 0.301)


def test_a_size_that_no_memory_could_hold():
    report = inspect_model("resnet18", (400_000, 300_000))
    assert report.layers[0].output_shape == (200_000, 150_000, 64)
    assert report.parameters == 11_689_512


@pytest.mark.parametrize(
    ("size", "cause"),
    [((4000, 3000), r"classifier\.0 takes 25,088 values"), ((8, 8), r"features\.23 fails")],
)
def test_a_size_that_does_not_fit_names_the_layer(size, cause):
    with pytest.raises(ModelError, match=f"vgg16 can't take .*{cause}.*--size"):
        inspect_model("vgg16", size)


class Unruly(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.ones(4, 3, 3, 3))
        self.twice = nn.Conv2d(4, 4, 3, padding="same", dilation=2)
        self.up = nn.ConvTranspose2d(4, 6, 2, stride=2, groups=2)
        self.norm = nn.BatchNorm2d(6)
        self.position = nn.Parameter(torch.ones(1, 36, 6))
        self.tokens = nn.Linear(6, 5)
        self.head = nn.Parameter(torch.ones(5, 2))
        self.auxiliary = nn.Linear(7, 7)

    def forward(self, x):
        x = functional.max_pool2d(functional.conv2d(x, self.kernel - self.kernel.mean()), 2)
        x = self.norm(self.up(self.twice(self.twice(x).relu_())))
        x = self.tokens(x.flatten(2).transpose(1, 2) + self.position)
        return torch.einsum("btc,ck->btk", x, self.head).mean(1)


def test_functional_calls_shared_modules_tokens_and_loose_parameters():
    account = count_network(Unruly(), (8, 8, 3))
    assert [(x.name, x.kind, x.output_shape, x.parameters) for x in account.layers] == [
        ("kernel", "conv", (6, 6, 4), 108),
        ("max_pool2d", "max pool", (3, 3, 4), 0),
        ("twice", "conv", (3, 3, 4), 148),
        ("twice#2", "conv", (3, 3, 4), 0),
        ("up", "deconv", (6, 6, 6), 54),
        ("norm", "norm", (6, 6, 6), 12),
        ("position", "other", (36, 6), 216),
        ("tokens", "dense", (36, 5), 35),
        ("head", "dense", (36, 2), 10),
        ("(unused)", "unused", (), 56),
    ]
    assert totals(account) == pytorch_totals(Unruly(), (8, 8, 3))


def test_attention_is_counted_though_pytorch_would_fuse_it():
    network = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32)
    account = count_network(network, (32, 32, 3))
    assert totals(account) == pytorch_totals(network, (32, 32, 3))
    assert [layer.kind for layer in account.layers].count("matmul") == 4


def test_counting_leaves_a_network_as_it_was():
    network = Unruly()
    network.twice.eval()
    before = copy.deepcopy(network)
    count_network(network, (8, 8, 3))
    torch.testing.assert_close(network.state_dict(), before.state_dict())
    assert [m.training for m in network.modules()] == [m.training for m in before.modules()]


def test_a_network_that_can_t_be_counted_writes_nothing_and_raises_nothing(tmp_path):
    write_layers(nn.Linear(5, 5), (8, 8, 3), tmp_path)
    assert not list(tmp_path.iterdir())
