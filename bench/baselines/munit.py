"""Reference MUNIT with the optional content bottleneck, with every layer and every pass of the published algorithm.

It shares no code with the engine. It is the plain baseline in eager float32, the tuned baseline with a
`BaselineConfig`, and the tests' oracle in float64. Parameters have the names of the official checkpoints.
"""

import copy
from collections import OrderedDict
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.baselines.config import BaselineConfig, instance_norm
from bench.baselines.trainer import BaselineTrainer, Tensors

DIRECTIONS = (("a", "b"), ("b", "a"))  # source and target
LOSS_WEIGHTS = {"adversarial": 1, "reconstruction": 10, "style": 1, "content": 1}


class ReflectionConv(nn.Conv2d):
    """CUDA's reflection padding returns channels-first tensors, which `preserves_format` avoids."""

    preserves_format = False

    def forward(self, x: Tensor) -> Tensor:
        padding = (self.kernel_size[0] - 1) // 2
        if not self.preserves_format:
            return super().forward(F.pad(x, (padding,) * 4, mode="reflect"))
        with torch.autocast("cpu", enabled=False):  # which would pad in float32
            padded = F.pad(x, (padding,) * 4, mode="reflect")
        return super().forward(padded.contiguous(memory_format=torch.channels_last))


class InstanceNorm(nn.Module):
    decomposed = False

    def forward(self, x: Tensor) -> Tensor:
        return instance_norm(x, self.decomposed)


class LayerNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.rand(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        std, mean = torch.std_mean(x.to(self.gamma.dtype), (1, 2, 3), keepdim=True)
        return ((x - mean) / (std + 1e-5) * self.gamma[:, None, None] + self.beta[:, None, None]).to(x.dtype)


def build_layer(*conv_arguments: int, **following: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(conv=ReflectionConv(*conv_arguments), **following))  # type: ignore[arg-type]


class Stack(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.model = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


class ResidualBlock(Stack):
    def __init__(self, channels: int) -> None:
        super().__init__(*(build_layer(channels, channels, 3, norm=InstanceNorm()) for _ in range(2)))

    def forward(self, x: Tensor, modulation: Tensor | None = None) -> Tensor:
        """`modulation` is (N, 2, 2, C, 1, 1): the shift and the scale of each of the two norms."""
        hidden = x
        for index, layer in enumerate(self.model):
            hidden = layer(hidden.relu() if index else hidden)
            if modulation is not None:
                hidden = hidden * modulation[:, index, 1] + modulation[:, index, 0]
        return x + hidden


class Generator(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        code_channels = 4 * channels
        self.enc_style = Stack(
            build_layer(3, channels, 7, relu=nn.ReLU()),
            *(build_layer(a * channels, b * channels, 4, 2, relu=nn.ReLU()) for a, b in pairwise((1, 2, 4, 4, 4))),
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(code_channels, 8, 1),
        )
        shapes = (3, channels, 7), (channels, 2 * channels, 4, 2), (2 * channels, code_channels, 4, 2)
        self.enc_content = Stack(
            *(build_layer(*shape, norm=InstanceNorm(), relu=nn.ReLU()) for shape in shapes),
            Stack(*(ResidualBlock(code_channels) for _ in range(4))),
        )
        self.dec = Stack(
            Stack(*(ResidualBlock(code_channels) for _ in range(4))),
            nn.Upsample(scale_factor=2),
            build_layer(code_channels, 2 * channels, 5, norm=LayerNorm(2 * channels), relu=nn.ReLU()),
            nn.Upsample(scale_factor=2),
            build_layer(2 * channels, channels, 5, norm=LayerNorm(channels), relu=nn.ReLU()),
            build_layer(channels, 3, 7, tanh=nn.Tanh()),
        )
        self.mlp = Stack(
            nn.Sequential(OrderedDict(fc=nn.Linear(8, code_channels), relu=nn.ReLU())),
            nn.Sequential(OrderedDict(fc=nn.Linear(code_channels, code_channels), relu=nn.ReLU())),
            nn.Sequential(OrderedDict(fc=nn.Linear(code_channels, 16 * code_channels))),
        )

    def encode_content(self, image: Tensor) -> Tensor:
        return self.enc_content(image)

    def encode_style(self, image: Tensor) -> Tensor:
        return self.enc_style(image).flatten(1)

    def decode(self, code: Tensor, style: Tensor) -> Tensor:
        modulations = self.mlp(style).view(len(style), 4, 2, 2, -1, 1, 1).unbind(1)
        blocks, *layers = self.dec.model
        for block, modulation in zip(blocks.model, modulations, strict=True):
            code = block(code, modulation)
        for layer in layers:
            code = layer(code)
        return code


class Discriminator(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        pairs = list(pairwise((3, channels, 2 * channels, 4 * channels, 8 * channels)))
        self.cnns = nn.ModuleList(
            nn.Sequential(
                *(build_layer(*pair, 4, 2, relu=nn.LeakyReLU(0.2)) for pair in pairs), nn.Conv2d(8 * channels, 1, 1)
            )
            for _ in range(3)
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        scores = []
        for index, network in enumerate(self.cnns):
            image = F.avg_pool2d(image, 3, 2, 1, count_include_pad=False) if index else image
            scores.append(network(image))
        return scores


def build_networks(width: float = 1.0) -> nn.ModuleDict:
    channels, networks = round(64 * width), nn.ModuleDict()
    for domain in "ab":
        networks.update({f"gen_{domain}": Generator(channels), f"dis_{domain}": Discriminator(channels)})
    for name, layer in networks.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight) if name.startswith("gen") else nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return networks


def get_checkpoint(networks: nn.ModuleDict, kind: str) -> dict[str, Tensors]:
    """Return the contents of the official checkpoint of the `kind` "gen" or "dis"."""
    return {domain: networks[f"{kind}_{domain}"].state_dict() for domain in "ab"}


def apply_config(networks: nn.ModuleDict, config: BaselineConfig) -> nn.ModuleDict:
    for layer in networks.modules():
        if isinstance(layer, InstanceNorm):
            layer.decomposed = config.rewrites
        elif isinstance(layer, ReflectionConv):
            layer.preserves_format = config.channels_last
    return networks.to(memory_format=config.memory_format)  # type: ignore[call-overload]


class Trainer(BaselineTrainer):
    """The two updates, at the initial learning rate. A batch without noise trains MUNIT without the bottleneck."""

    def __init__(
        self, networks: nn.ModuleDict, config: BaselineConfig | None = None, penalty_weight: float = 0.0
    ) -> None:
        super().__init__(config, next(networks.parameters()).device)
        self.networks, self.weights = apply_config(networks, self.config), LOSS_WEIGHTS | {"penalty": penalty_weight}
        self.groups = {
            name: nn.ModuleDict({domain: networks[f"{name[:3]}_{domain}"] for domain in "ab"})
            for name in ("discriminator", "generator")
        }
        self.optimizers = {
            name: self.create_optimizer(group, lr=1e-4, betas=(0.5, 0.999), weight_decay=1e-4)
            for name, group in self.groups.items()
        }
        generators = self.groups["generator"]
        self.ema_pairs = [(copy.deepcopy(generators), generators)]

        def compile_passes(group: nn.ModuleDict, method: str) -> dict[str, Any]:
            options: dict[str, Any] = {"mode": self.config.compile, "dynamic": False}
            functions = {domain: getattr(network, method) for domain, network in group.items()}
            return {key: torch.compile(x, **options) if self.config.compile else x for key, x in functions.items()}

        self.encode_content, self.encode_style, self.decode = (
            compile_passes(generators, method) for method in ("encode_content", "encode_style", "decode")
        )
        self.discriminate = compile_passes(self.groups["discriminator"], "forward")

    def prepare_inputs(self, batch: Tensors, step: int) -> Tensors:
        images = {key: batch[key].contiguous(memory_format=self.config.memory_format) for key in ("image_a", "image_b")}
        return batch | images

    def run_updates(self, inputs: Tensors) -> Tensors:
        losses = {}
        for name, optimizer in self.optimizers.items():
            is_generator = name == "generator"
            self.groups["discriminator"].requires_grad_(not (is_generator and self.config.freeze_networks))
            with self.autocast():
                terms = (self.compute_generator_losses if is_generator else self.compute_discriminator_losses)(inputs)
            self.scaler.scale(sum(self.weights[key[:-2]] * term for key, term in terms.items())).backward()
            self.scaler.step(optimizer)
            self.scaler.update()
            self.networks.requires_grad_().zero_grad()
            losses |= {f"{name}/{key}": term.detach() for key, term in terms.items()}
        return losses

    def generate(self, domain: str, code: Tensor, style: Tensor, noise: Tensor | None) -> Tensor:
        return self.decode[domain](code if noise is None else code + noise.movedim(3, 1).to(code.dtype), style)

    def compute_adversarial_loss(self, domain: str, image: Tensor, target: float) -> Tensor:
        dtype = torch.promote_types(image.dtype, torch.float32)
        return torch.stack([(x.to(dtype) - target).square().mean() for x in self.discriminate[domain](image)]).sum()

    def compute_discriminator_losses(self, batch: Tensors) -> Tensors:
        terms = {}
        for source, target in DIRECTIONS:
            with torch.no_grad():
                code, style = self.encode_content[source](batch[f"image_{source}"]), f"discriminator_style_{target}"
                fake = self.generate(target, code, batch[style], batch.get(f"noise/discriminator_{target}"))
            real_loss = self.compute_adversarial_loss(target, batch[f"image_{target}"], 1)
            terms[f"adversarial_{target}"] = real_loss + self.compute_adversarial_loss(target, fake, 0)
        return terms

    def compute_generator_losses(self, batch: Tensors) -> Tensors:
        terms = {}
        for source, target in DIRECTIONS:
            image, style = batch[f"image_{source}"], batch[f"generator_style_{target}"]
            code, own_style = self.encode_content[source](image), self.encode_style[source](image)
            reconstruction = self.generate(source, code, own_style, batch.get(f"noise/reconstruction_{source}"))
            fake = self.generate(target, code, style, batch.get(f"noise/generator_{target}"))
            terms |= {
                f"adversarial_{target}": self.compute_adversarial_loss(target, fake, 1),
                f"reconstruction_{source}": F.l1_loss(reconstruction, image),
                f"style_{target}": F.l1_loss(self.encode_style[target](fake), style),
                f"content_{source}": F.l1_loss(self.encode_content[target](fake), code),
            }
            if self.weights["penalty"]:
                terms[f"penalty_{source}"] = code.to(image.dtype).square().flatten(1).sum(1).mean()
        return terms
