"""Reference StarGAN v2 with the content bottleneck, with every layer and every pass as the papers describe them.

It shares no code with the engine. It is the plain baseline in eager float32, the tuned baseline with a
`BaselineConfig`, and the tests' oracle in float64. Parameters have the names of the official checkpoints.
"""

import copy
import math
from contextlib import nullcontext
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.baselines.config import BaselineConfig, instance_norm
from bench.baselines.r1 import TransposedInputGradients
from bench.baselines.trainer import BaselineTrainer, Tensors

# The name, the source of the styles, the networks that are trained, and those that only pass gradients through.
UPDATES = [
    ("discriminator", "latent", ["discriminator"], []),
    ("discriminator", "reference", ["discriminator"], []),
    ("generator", "latent", ["generator", "mapping_network", "style_encoder"], ["discriminator"]),
    ("generator", "reference", ["generator"], ["discriminator", "style_encoder"]),
]


def get_channel_count(resolution: int, width: float) -> int:
    return max(1, round(min(512, 16384 // resolution) * width))


def get_channel_pairs(size: int, final_size: int, width: float) -> list[tuple[int, int]]:
    """Return (in_channels, out_channels) of each block that downsamples from `size` to `final_size`."""
    levels = range(int(math.log2(size // final_size)) + 1)
    return list(pairwise(get_channel_count(size >> level, width) for level in levels))


def create_activation() -> nn.Module:
    return nn.LeakyReLU(0.2)


def create_shortcut(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1, bias=False)


class DecomposedInstanceNorm(nn.InstanceNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        return (instance_norm(x, True) * self.weight[:, None, None] + self.bias[:, None, None]).to(x.dtype)


class Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, *, normalize: bool, downsample: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, in_channels, 3, padding=1)
        self.conv2 = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.norm1, self.norm2 = (
            nn.InstanceNorm2d(in_channels, affine=True) if normalize else nn.Identity() for _ in range(2)
        )
        self.conv1x1 = create_shortcut(in_channels, out_channels)
        self.pool = nn.AvgPool2d(2) if downsample else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        main = self.pool(self.conv1(F.leaky_relu(self.norm1(x), 0.2)))
        main = self.conv2(F.leaky_relu(self.norm2(main), 0.2))
        return (main + self.pool(self.conv1x1(x))) / math.sqrt(2)


class AdaIN(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc = nn.Linear(64, 2 * channels)
        self.decomposed = False

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        gamma, beta = self.fc(style)[:, :, None, None].chunk(2, dim=1)
        return instance_norm(x, self.decomposed) * (1 + gamma) + beta


class StyledBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, *, upsample: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.norm1, self.norm2 = AdaIN(in_channels), AdaIN(out_channels)
        self.conv1x1 = create_shortcut(in_channels, out_channels)
        self.upsample = nn.Upsample(scale_factor=2) if upsample else nn.Identity()

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        main = self.conv1(self.upsample(F.leaky_relu(self.norm1(x, style), 0.2)))
        main = self.conv2(F.leaky_relu(self.norm2(main, style), 0.2))
        return (main + self.conv1x1(self.upsample(x))) / math.sqrt(2)


class Generator(nn.Module):
    def __init__(self, size: int, width: float = 1.0) -> None:
        super().__init__()
        channel_pairs = get_channel_pairs(size, 16, width)
        stem_channels, code_channels = channel_pairs[0][0], channel_pairs[-1][1]
        self.from_rgb = nn.Conv2d(3, stem_channels, 3, padding=1)
        self.encode = nn.Sequential(
            *[Block(*pair, normalize=True, downsample=True) for pair in channel_pairs],
            *[Block(code_channels, code_channels, normalize=True, downsample=False) for _ in range(2)],
        )
        self.decode = nn.ModuleList(
            [StyledBlock(code_channels, code_channels, upsample=False) for _ in range(2)]
            + [StyledBlock(*pair[::-1], upsample=True) for pair in reversed(channel_pairs)]
        )
        self.to_rgb = nn.Sequential(
            nn.InstanceNorm2d(stem_channels, affine=True), create_activation(), nn.Conv2d(stem_channels, 3, 1)
        )

    def forward(self, image: Tensor, style: Tensor) -> Tensor:
        return self.forward_with_code(image, style, None)[0]

    def forward_with_code(self, image: Tensor, style: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        code = self.encode(self.from_rgb(image))
        x = code if noise is None else code + noise.to(code.dtype)
        for block in self.decode:
            x = block(x, style)
        return self.to_rgb(x), code


def select_domain(outputs: list[Tensor], domain: Tensor) -> Tensor:
    stacked = torch.stack(outputs, dim=1)
    # The backward pass of `gather` is one scatter, whereas that of advanced indexing sorts its indices.
    index = domain.view(-1, *[1] * (stacked.ndim - 1)).expand_as(stacked[:, :1])
    return stacked.gather(1, index).squeeze(1)


def build_mlp(*widths: int) -> list[nn.Module]:
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]


class MappingNetwork(nn.Module):
    def __init__(self, domain_count: int, width: float = 1.0) -> None:
        super().__init__()
        hidden = [get_channel_count(4, width)] * 4
        self.shared = nn.Sequential(*build_mlp(16, *hidden))
        self.unshared = nn.ModuleList(nn.Sequential(*build_mlp(*hidden, 64)[:-1]) for _ in range(domain_count))

    def forward(self, latent: Tensor, domain: Tensor) -> Tensor:
        features = self.shared(latent)
        return select_domain([head(features) for head in self.unshared], domain)


def build_backbone(size: int, width: float) -> list[nn.Module]:
    final_channels = get_channel_count(4, width)
    blocks = [Block(*pair, normalize=False, downsample=True) for pair in get_channel_pairs(size, 4, width)]
    return [
        nn.Conv2d(3, get_channel_count(size, width), 3, padding=1),
        *blocks,
        create_activation(),
        nn.Conv2d(final_channels, final_channels, 4),
        create_activation(),
    ]


class StyleEncoder(nn.Module):
    def __init__(self, size: int, domain_count: int, width: float = 1.0) -> None:
        super().__init__()
        self.shared = nn.Sequential(*build_backbone(size, width))
        self.unshared = nn.ModuleList(nn.Linear(get_channel_count(4, width), 64) for _ in range(domain_count))

    def forward(self, image: Tensor, domain: Tensor) -> Tensor:
        features = self.shared(image).flatten(1)
        return select_domain([head(features) for head in self.unshared], domain)


class Discriminator(nn.Module):
    def __init__(self, size: int, domain_count: int, width: float = 1.0) -> None:
        super().__init__()
        self.main = nn.Sequential(*build_backbone(size, width), nn.Conv2d(get_channel_count(4, width), domain_count, 1))

    def forward(self, image: Tensor, domain: Tensor) -> Tensor:
        return select_domain(list(self.main(image).flatten(1).unbind(1)), domain)


def build_networks(size: int, domain_count: int, width: float = 1.0) -> nn.ModuleDict:
    networks = nn.ModuleDict(
        {
            "generator": Generator(size, width),
            "mapping_network": MappingNetwork(domain_count, width),
            "style_encoder": StyleEncoder(size, domain_count, width),
            "discriminator": Discriminator(size, domain_count, width),
        }
    )
    for layer in networks.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return networks


def apply_config(networks: nn.ModuleDict, config: BaselineConfig) -> nn.ModuleDict:
    for layer in networks.modules() if config.rewrites else ():
        if isinstance(layer, AdaIN):
            layer.decomposed = True
        elif isinstance(layer, nn.InstanceNorm2d):
            layer.__class__ = DecomposedInstanceNorm
    return networks.to(memory_format=config.memory_format)  # type: ignore[call-overload]


class Trainer(BaselineTrainer):
    """The four updates. A batch without noise trains plain StarGAN v2."""

    def __init__(
        self, networks: nn.ModuleDict, config: BaselineConfig | None = None, penalty_weight: float = 8e-4
    ) -> None:
        super().__init__(config, next(networks.parameters()).device)
        self.networks, self.penalty_weight = apply_config(networks, self.config), penalty_weight
        self.ema_networks = {name: copy.deepcopy(networks[name]) for name in networks if name != "discriminator"}
        self.ema_pairs = [(ema_network, networks[name]) for name, ema_network in self.ema_networks.items()]
        self.optimizers = {
            name: self.create_optimizer(
                network, lr=1e-6 if name == "mapping_network" else 1e-4, betas=(0.0, 0.99), weight_decay=1e-4
            )
            for name, network in networks.items()
        }
        passes = [networks.generator.forward_with_code, *(networks[name].forward for name in list(networks)[1:])]
        if self.config.compile:
            passes = [torch.compile(function, mode=self.config.compile, dynamic=False) for function in passes]
        self.generate, self.map_latent, self.run_style_encoder, self.discriminate = passes

    def prepare_inputs(self, batch: Tensors, step: int) -> Tensors:
        inputs = {key: x.permute(0, 3, 1, 2) if key.startswith("noise/") else x for key, x in batch.items()}
        inputs |= {
            key: x.contiguous(memory_format=self.config.memory_format) for key, x in inputs.items() if x.ndim == 4
        }
        return inputs | {"diversity_weight": batch["source"].new_full((), 2 * max(0, 1 - (step - 1) / 100_000))}

    def run_updates(self, inputs: Tensors) -> Tensors:
        weights, losses = {"diversity": -inputs["diversity_weight"], "penalty": self.penalty_weight}, {}
        for name, style_source, trained_names, frozen_names in UPDATES:
            for frozen_name in frozen_names if self.config.freeze_networks else ():
                self.networks[frozen_name].requires_grad_(False)
            compute_losses = self.compute_generator_losses if name == "generator" else self.compute_discriminator_losses
            with self.autocast():
                terms = compute_losses(inputs, style_source)
            self.scaler.scale(sum(weights.get(key, 1) * term for key, term in terms.items())).backward()
            for trained_name in trained_names:
                self.scaler.step(self.optimizers[trained_name])
            self.scaler.update()
            self.networks.requires_grad_().zero_grad()
            losses |= {f"{name}_{style_source}/{key}": term.detach() for key, term in terms.items()}
        return losses

    def encode_style(self, image: Tensor, domain: Tensor) -> Tensor:
        # A frozen encoder's style also requires a gradient, so that the generator needs no further compiled graphs.
        return self.run_style_encoder(image, domain).requires_grad_(torch.is_grad_enabled())

    def compute_style(self, batch: Tensors, style_source: str, suffix: str = "") -> Tensor:
        network = self.map_latent if style_source == "latent" else self.encode_style
        return network(batch[style_source + suffix], batch["target_domain"])

    def compute_discriminator_losses(self, batch: Tensors, style_source: str) -> Tensors:
        real = batch["source"].detach().requires_grad_()
        # torch.compile does not support double backward, so this pass stays eager.
        with TransposedInputGradients() if self.config.transposed_r1 else nullcontext():
            logits = self.networks.discriminator(real, batch["source_domain"])
        (gradient,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
        noise = batch.get("noise/generator_latent" if style_source == "latent" else "noise/discriminator_reference")
        with torch.no_grad():
            fake, _ = self.generate(batch["source"], self.compute_style(batch, style_source), noise)
        return {
            "real": F.softplus(-logits.to(real.dtype)).mean(),
            "fake": F.softplus(self.discriminate(fake, batch["target_domain"]).to(real.dtype)).mean(),
            "r1": gradient.square().flatten(1).sum(1).mean() / 2,
        }

    def compute_generator_losses(self, batch: Tensors, style_source: str) -> Tensors:
        source, target, noise = batch["source"], batch["target_domain"], f"noise/generator_{style_source}"
        style = self.compute_style(batch, style_source)
        fake, code = self.generate(source, style, batch.get(noise))
        with torch.no_grad():
            second_fake, _ = self.generate(
                source, self.compute_style(batch, style_source, "2"), batch.get(f"{noise}/diversity")
            )
        reconstruction, _ = self.generate(
            fake, self.encode_style(source, batch["source_domain"]), batch.get(f"{noise}/cycle")
        )
        terms = {
            "adversarial": F.softplus(-self.discriminate(fake, target).to(source.dtype)).mean(),
            "style": F.l1_loss(self.encode_style(fake, target), style),
            "diversity": F.l1_loss(fake, second_fake),
            "cycle": F.l1_loss(reconstruction, source),
        }
        if self.penalty_weight:
            terms["penalty"] = code.to(source.dtype).square().flatten(1).sum(1).mean()
        return terms
