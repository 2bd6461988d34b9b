"""Each option of the tuned baseline must reproduce the plain baseline in float64."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.baselines import cfft, munit, stargan
from bench.baselines.config import BaselineConfig
from bench.baselines.r1 import TransposedInputGradients
from bench.baselines.trainer import WARMUP_STEP_COUNT
from bench.baselines.vgg import Vgg, create_vgg_weights
from tests.seeded import create_image, create_normal, create_weight

aten = torch.ops.aten
CUDA_GRAPH = {"cuda_graph": True, "fused_adam": True}
ALL_OPTIONS = dict.fromkeys(("channels_last", "rewrites", "freeze_networks", "transposed_r1"), True) | CUDA_GRAPH


class RecordedGraph(TorchDispatchMode):
    """A CPU model of `torch.cuda.CUDAGraph`, which replays operators on the same tensors with the same scalars."""

    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket not in (aten._local_scalar_dense, aten.lift_fresh), "host access during capture"
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten" and not function.is_view and torch.Tag.inplace_view not in function.tags:
            self.calls.append((function, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))))
        return result

    def replay(self):
        self.replay_count += 1
        if self.replay_count == 1:  # unlike a real capture, recording has already run the operators
            return
        for function, args, kwargs, result in self.calls:
            for target, value in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(target, Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


@contextmanager
def simulate_cuda_graphs():
    graph = RecordedGraph()
    with mock.patch.multiple(
        torch.cuda,
        Stream=mock.Mock(),
        current_stream=mock.Mock(),
        stream=nullcontext,
        CUDAGraph=lambda: graph,
        graph=lambda graph, stream: graph,
    ):
        yield graph


def seed_parameters(networks):
    with torch.no_grad():
        for name, parameter in networks.double().named_parameters():
            parameter.copy_(create_weight(name, parameter.shape))
    return networks


def build_stargan_trainers(configs, device):
    networks = seed_parameters(stargan.build_networks(32, 3, 1 / 16)).to(device)
    return [stargan.Trainer(copy.deepcopy(networks), config) for config in configs]


def create_stargan_batch(step):
    batch = {name: create_image(f"{name}{step}", (2, 3, 32, 32)) for name in ("source", "reference", "reference2")}
    batch |= {name: create_normal(f"{name}{step}", (2, 16)) for name in ("latent", "latent2")}
    batch["noise/generator_latent"] = create_normal(f"noise{step}", (2, 16, 16, 32))
    return batch | {"source_domain": (torch.arange(2) + step) % 3, "target_domain": (torch.arange(2) + step + 1) % 3}


def build_cfft_trainers(configs, device):
    model_configs = [cfft.ModelConfig(64, 1 / 16, hiformer=((4, 1),), rewrites=x.rewrites) for x in configs]
    networks = {"model": cfft.Translator(model_configs[0]), "discriminator": cfft.Discriminator(model_configs[0])}
    weights = seed_parameters(nn.ModuleDict(networks)).to(device).state_dict()
    return [
        cfft.Trainer(model_config, Vgg(create_vgg_weights((2, 2, 3, 3, 2)), [2, 3, 5, 7, 11]), weights, config)
        for model_config, config in zip(model_configs, configs, strict=True)
    ]


def create_cfft_batch(step):
    channels = {"photo": 3, "exemplar": 3, "content0": 1}
    batch = {name: create_image(f"{name}{step}", (1, count, 64, 64)) for name, count in channels.items()}
    return batch | {"is_pseudo": torch.full((1,), step % 2)}


def build_munit_trainers(configs, device):
    networks = seed_parameters(munit.build_networks(1 / 16)).to(device)
    return [munit.Trainer(copy.deepcopy(networks), config) for config in configs]


def create_munit_batch(step):
    batch = {f"image_{domain}": create_image(f"{domain}{step}", (1, 3, 64, 64)) for domain in "ab"}
    names = (f"{update}_style_{domain}" for update in ("discriminator", "generator") for domain in "ab")
    return batch | {name: create_normal(f"{name}{step}", (1, 8)) for name in names}


MODELS = {
    "stargan": (build_stargan_trainers, create_stargan_batch),
    "cfft": (build_cfft_trainers, create_cfft_batch),
    "munit": (build_munit_trainers, create_munit_batch),
}


def assert_equals_plain_baseline(model, options, step_count, device="cpu"):
    build_trainers, create_batch = MODELS[model]
    torch.manual_seed(0)
    expected, actual = build_trainers([BaselineConfig(), BaselineConfig(**options)], device)
    for step in range(1, 20_001 * step_count, 20_001):  # large strides change the diversity and EMA weights
        batch = {name: x.to(device) for name, x in create_batch(step).items()}
        torch.testing.assert_close(actual.step(batch, step), expected.step(batch, step), rtol=1e-8, atol=1e-9)
    for networks in zip(*([x.networks, *(ema for ema, _ in x.ema_pairs)] for x in (actual, expected)), strict=True):
        torch.testing.assert_close(*(network.state_dict() for network in networks), rtol=0, atol=1e-8)


@pytest.mark.parametrize("option", ["freeze_networks", "transposed_r1"])
def test_option_equals_plain_baseline(option):
    assert_equals_plain_baseline("stargan", {option: True}, step_count=2)


@pytest.mark.parametrize(
    ("model", "options"),
    [("stargan", CUDA_GRAPH), ("stargan", ALL_OPTIONS), ("cfft", ALL_OPTIONS), ("munit", ALL_OPTIONS)],
)
def test_replayed_steps_equal_plain_baseline(model, options):
    with simulate_cuda_graphs() as graph:
        assert_equals_plain_baseline(model, options, WARMUP_STEP_COUNT + 2)
    assert graph.replay_count == 2


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_cuda_graph_equals_plain_baseline(model):
    assert_equals_plain_baseline(model, ALL_OPTIONS, WARMUP_STEP_COUNT + 2, "cuda")


@pytest.mark.parametrize("autocast", [False, True])
def test_transposed_r1_uses_no_large_filter_and_no_early_weight_gradient(autocast):
    discriminator, x = stargan.Discriminator(32, 3, 1 / 16), create_image("x", (2, 3, 32, 32)).float().requires_grad_()

    def record_backward_passes(context):
        with torch.autocast("cpu", enabled=autocast), context:
            logits = discriminator(x, torch.tensor([0, 2]))
        with RecordedGraph() as first_pass:
            (gradient,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        with RecordedGraph() as second_pass:
            gradient.square().sum().backward()
        filter_sizes = [args[1].shape[-1] for f, args, *_ in second_pass.calls if f is aten.convolution.default]
        return {function for function, *_ in first_pass.calls}, max(filter_sizes)

    assert record_backward_passes(nullcontext())[1] == 32
    first_pass_operators, max_filter_size = record_backward_passes(TransposedInputGradients())
    assert aten.convolution_backward.default not in first_pass_operators and max_filter_size == 4
