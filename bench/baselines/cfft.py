"""Reference CFFT-GAN in plain PyTorch: the plain and tuned baselines of the benchmarks, and the tests' oracle.

It shares no code with the engine, but uses the engine's parameter names, so that state dicts load unchanged.
`BaselineConfig` and `ModelConfig.rewrites` enable PyTorch's optimizations without changing the layers or the passes.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.baselines.config import BaselineConfig, instance_norm
from bench.baselines.trainer import BaselineTrainer, Tensors
from bench.baselines.vgg import Vgg


@dataclass(frozen=True)
class ModelConfig:
    size: int = 512
    width: float = 1.0
    content_channels: tuple[int, ...] = (1,)
    fusion: str = "cfft"
    features: int = 64
    hiformer: tuple[tuple[int, int], ...] = ((1, 2), (4, 2), (16, 2), (64, 2), (16, 2), (4, 2), (1, 2), (1, 1))
    conditional_discriminator: bool = False
    discriminator_match_weight: float = 0.0
    color_skip: bool = False
    rewrites: bool = False

    def scale(self, channels: int) -> int:
        return round(channels * self.width)

    @property
    def grid_size(self) -> int:
        return min(self.features, self.size // 4)


def leaky_relu(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2)


def create_reflect_conv(in_channels: int, out_channels: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1, padding_mode="reflect", bias=bias)


class SpectralConv(nn.Conv2d):
    def __init__(self, *args, **kwargs) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("u", F.normalize(torch.randn(self.out_channels), dim=0))

    @torch.no_grad()
    def run_power_iteration(self) -> None:
        matrix = self.weight.flatten(1)
        self.u.copy_(F.normalize(matrix @ F.normalize(self.u @ matrix, dim=0), dim=0))

    def forward(self, x: Tensor) -> Tensor:
        matrix = self.weight.flatten(1)
        v = F.normalize((self.u[:, None] * matrix.detach()).sum(0), dim=0)
        return self._conv_forward(x, self.weight / (self.u * (matrix * v).sum(1)).sum(), self.bias)


class Spade(nn.Module):
    def __init__(self, channels: int, condition_channels: int, config: ModelConfig) -> None:
        super().__init__()
        self.rewrites = config.rewrites
        self.mlp_shared = create_reflect_conv(condition_channels, config.scale(128))
        self.mlp_gamma = create_reflect_conv(config.scale(128), channels)
        self.mlp_beta = create_reflect_conv(config.scale(128), channels)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        hidden = F.relu(self.mlp_shared(F.interpolate(condition, x.shape[2:])))
        if self.rewrites:
            weight = torch.cat([self.mlp_gamma.weight, self.mlp_beta.weight])
            bias = torch.cat([self.mlp_gamma.bias, self.mlp_beta.bias])
            gamma, beta = F.conv2d(F.pad(hidden, (1, 1, 1, 1), "reflect"), weight, bias).chunk(2, dim=1)
        else:
            gamma, beta = self.mlp_gamma(hidden), self.mlp_beta(hidden)
        return (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + 1e-5).sqrt() * (1 + gamma) + beta


class SpadeBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, condition_channels: int, config: ModelConfig) -> None:
        super().__init__()
        hidden_channels = min(in_channels, out_channels)
        self.norm_0 = Spade(in_channels, condition_channels, config)
        self.norm_1 = Spade(hidden_channels, condition_channels, config)
        self.conv_0 = SpectralConv(in_channels, hidden_channels, 3, padding=1, padding_mode="reflect")
        self.conv_1 = SpectralConv(hidden_channels, out_channels, 3, padding=1, padding_mode="reflect")
        self.learned_shortcut = in_channels != out_channels
        if self.learned_shortcut:
            self.norm_s = Spade(in_channels, condition_channels, config)
            self.conv_s = SpectralConv(in_channels, out_channels, 1, bias=False)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shortcut = self.conv_s(self.norm_s(x, condition)) if self.learned_shortcut else x
        x = self.conv_0(leaky_relu(self.norm_0(x, condition)))
        return shortcut + self.conv_1(leaky_relu(self.norm_1(x, condition)))


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, config: ModelConfig) -> None:
        super().__init__()
        self.rewrites = config.rewrites
        self.conv_0 = create_reflect_conv(channels, channels, False)
        self.conv_1 = create_reflect_conv(channels, channels, False)
        self.slope = nn.Parameter(torch.full((1,), 0.25))

    def forward(self, x: Tensor) -> Tensor:
        y = F.prelu(instance_norm(self.conv_0(x), self.rewrites), self.slope)
        return F.prelu(x + instance_norm(self.conv_1(y), self.rewrites), self.slope)


class Encoder(nn.Module):
    def __init__(self, in_channels: int, config: ModelConfig) -> None:
        super().__init__()
        self.rewrites = config.rewrites
        downsample_count = int(math.log2(config.size / config.grid_size))
        widths = [config.scale(channels) for channels in (32, 64, *[128] * downsample_count)]
        self.stem = SpectralConv(in_channels, widths[0], 3, padding=1, bias=False)
        self.convs = nn.ModuleList(
            SpectralConv(a, b, 3, 2 if i else 1, 1, bias=False) for i, (a, b) in enumerate(pairwise(widths))
        )
        self.residuals = nn.ModuleList(ResidualBlock(channels, config) for channels in widths[1:])
        self.block = SpadeBlock(config.scale(128), config.scale(128), in_channels, config)
        self.project = nn.Conv2d(config.scale(128), config.scale(64), 1)

    def forward(self, image: Tensor) -> Tensor:
        x = instance_norm(self.stem(image), self.rewrites)
        for conv, residual in zip(self.convs, self.residuals, strict=True):
            x = residual(instance_norm(conv(leaky_relu(x)), self.rewrites))
        x = self.project(self.block(x, image))
        return x / (x.square().sum(1, keepdim=True) + 1e-12).sqrt()


class TransformerBlock(nn.Module):
    def __init__(self, dim: int, config: ModelConfig) -> None:
        super().__init__()
        self.rewrites = config.rewrites
        self.head_count = max(head_count for head_count in (1, 2, 4) if dim % head_count == 0 and dim >= 4 * head_count)
        self.norm_0, self.norm_1 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv, self.project = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim)
        self.expand, self.contract = nn.Linear(dim, config.scale(512)), nn.Linear(config.scale(512), dim)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm_0(x)).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        if self.rewrites:
            attended = F.scaled_dot_product_attention(q, k, v)
        else:
            attended = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.contract(F.gelu(self.expand(self.norm_1(x))))


class Cfft(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        dim, self.splits = config.scale(64), [math.isqrt(windows) for windows, _ in config.hiformer]
        self.position = nn.Parameter(0.02 * torch.randn(config.grid_size**2, 2 * dim))
        self.wide = nn.Sequential(*(TransformerBlock(2 * dim, config) for _ in range(3)))
        self.compress = nn.Linear(2 * dim, dim)
        self.narrow = nn.Sequential(*(TransformerBlock(dim, config) for _ in range(3)))
        self.hiformer = nn.ModuleList(
            nn.Sequential(*(TransformerBlock(dim, config) for _ in range(n))) for _, n in config.hiformer
        )

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        n, dim, size, _ = content.shape
        x = torch.cat([content, style], 1).flatten(2).mT + self.position
        x = self.narrow(self.compress(self.wide(x)))
        for splits, stage in zip(self.splits, self.hiformer, strict=True):
            window_size = size // splits
            windows = x.reshape(n, splits, window_size, splits, window_size, dim).transpose(2, 3)
            x = stage(windows.reshape(-1, window_size**2, dim)).reshape(windows.shape).transpose(2, 3)
        return x.reshape(n, size, size, dim).permute(0, 3, 1, 2)


class AdainFusion(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(config.scale(64), config.scale(128)),
            nn.ReLU(),
            nn.Linear(config.scale(128), 2 * config.scale(64)),
        )

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        gamma, beta = self.mlp(style.mean((2, 3)))[:, :, None, None].chunk(2, dim=1)
        return F.instance_norm(content) * (1 + gamma) + beta


class CorrelationFusion(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.residuals = nn.Sequential(*(ResidualBlock(config.scale(64), config) for _ in range(4)))

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        a, b = (self.residuals(x).flatten(2) for x in (content, style))
        a, b = (x / (x.square().sum(1, keepdim=True) + 1e-12).sqrt() for x in (a, b))
        return (style.flatten(2) @ (a.mT @ b / 0.01).softmax(-1).mT).view_as(content)


class Generator(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.initial_size, condition_channels = config.size // 32, config.scale(64) + sum(config.content_channels)
        widths = [config.scale(channels) for channels in (512, 512, 512, 512, 512, 256, 128, 64)]
        self.stem = nn.Conv2d(condition_channels, widths[0], 3, padding=1)
        self.blocks = nn.ModuleList(SpadeBlock(a, b, condition_channels, config) for a, b in pairwise(widths))
        self.to_rgb = nn.Conv2d(widths[-1], 3, 3, padding=1)

    def forward(self, condition: Tensor, color_logits: Tensor | None = None) -> Tensor:
        x = self.stem(F.interpolate(condition, self.initial_size))
        for index, block in enumerate(self.blocks):
            x = block(x if index in (0, 2) else F.interpolate(x, scale_factor=2), condition)
        x = self.to_rgb(leaky_relu(x))
        return (x if color_logits is None else x + color_logits.to(x.dtype)).tanh()


class Translator(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.rewrites, self.color_skip = config.rewrites, config.color_skip
        fusion = {"cfft": Cfft, "adain": AdainFusion, "correlation": CorrelationFusion}[config.fusion]
        self.content_encoders = nn.ModuleList(Encoder(channels, config) for channels in config.content_channels)
        self.photo_encoder = Encoder(3, config)
        self.fusions = nn.ModuleList(fusion(config) for _ in config.content_channels)
        self.generator = Generator(config)

    def forward(self, contents: Sequence[Tensor], exemplar: Tensor) -> tuple[Tensor, list[Tensor]]:
        features = [encoder(x) for encoder, x in zip(self.content_encoders, contents, strict=True)]
        fused, color_logits = self.photo_encoder(exemplar), None
        if self.color_skip:
            color = exemplar.mean((2, 3), keepdim=True)
            fused = torch.cat([fused[:, :3] + 2 * color, fused[:, 3:]], 1)
            color_logits = color.clamp(-0.95, 0.95).atanh()
        for fusion, feature in zip(self.fusions, features, strict=True):
            fused = fusion(feature, fused)
        condition = torch.cat([fused, *(F.adaptive_avg_pool2d(x, fused.shape[2:]) for x in contents)], 1)
        if self.rewrites and torch.is_autocast_enabled(condition.device.type):
            condition = condition.to(torch.get_autocast_dtype(condition.device.type))  # before it is upsampled
        return self.generator(condition, color_logits), features


class PatchDiscriminator(nn.Module):
    def __init__(self, in_channels: int, config: ModelConfig) -> None:
        super().__init__()
        self.rewrites = config.rewrites
        self.stem = nn.Conv2d(in_channels, config.scale(64), 4, 2, 1)
        shapes = [(64, 128, 2), (128, 256, 2), (256, 512, 1)]
        self.convs = nn.ModuleList(
            SpectralConv(config.scale(a), config.scale(b), 4, stride, 1, bias=False) for a, b, stride in shapes
        )
        self.logits = nn.Conv2d(config.scale(512), 1, 4, 1, 1)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = [leaky_relu(self.stem(x))]
        for conv in self.convs:
            features.append(leaky_relu(instance_norm(conv(features[-1]), self.rewrites)))
        return [*features, self.logits(features[-1])]


class Discriminator(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.conditional = config.conditional_discriminator
        self.scales = nn.ModuleList(
            PatchDiscriminator(3 + self.conditional * sum(config.content_channels), config) for _ in range(2)
        )

    def forward(self, image: Tensor, contents: Sequence[Tensor]) -> list[list[Tensor]]:
        x = torch.cat([image, *contents], 1) if self.conditional else image
        return [self.scales[0](x), self.scales[1](F.avg_pool2d(x, 3, 2, 1, count_include_pad=False))]


def contextual_loss(x: Tensor, y: Tensor) -> Tensor:
    center = y.mean(1, keepdim=True)
    x, y = (F.normalize(features - center, dim=1).flatten(2) for features in (x, y))
    distance = 1 - x.mT @ y
    relative = distance / (distance.amin(-1, keepdim=True) + 1e-3)
    return -((1 - relative) / 0.1).softmax(-1).amax(-1).mean(-1).log().mean()


class Trainer(BaselineTrainer):
    """The two updates of Eq. 9, generator first."""

    def __init__(
        self, model_config: ModelConfig, vgg: Vgg, weights: Tensors, config: BaselineConfig | None = None
    ) -> None:
        """`weights` are keyed `model.…` and `discriminator.…`, and set the device and the dtype."""
        example = next(iter(weights.values()))
        super().__init__(config, example.device)
        self.model_config = model_config
        self.translator, self.discriminator, self.vgg = Translator(model_config), Discriminator(model_config), vgg
        self.networks = nn.ModuleDict({"model": self.translator, "discriminator": self.discriminator})
        for network in (self.networks, vgg):
            network.to(example.device, example.dtype, memory_format=self.config.memory_format)
        self.networks.load_state_dict(weights)
        vgg.features.to(self.config.autocast or example.dtype)
        self.ema_model = copy.deepcopy(self.translator).requires_grad_(False)
        self.ema_pairs = [(self.ema_model, self.translator)]
        self.optimizers = [
            self.create_optimizer(network, lr=lr, betas=(0.0, 0.999))
            for network, lr in ((self.translator, 1e-4), (self.discriminator, 4e-4))
        ]
        if self.config.compile:
            # Compile each network separately, so that repeated encoders and layers share their graphs.
            options = {"mode": self.config.compile, "dynamic": False}
            for module in (*self.networks.modules(), vgg):
                if isinstance(module, Encoder | TransformerBlock | Generator | Discriminator | Vgg):
                    module.compile(**options)
            self.compute_vgg_losses = torch.compile(self.compute_vgg_losses, **options)  # type: ignore[method-assign]

    def compute_vgg_losses(
        self, output: list[Tensor], target: list[Tensor], style: list[Tensor], is_pseudo: Tensor
    ) -> Tensors:
        sample_mask = is_pseudo.view(-1, 1, 1, 1)
        layers = zip((1 / 32, 1 / 16, 1 / 8, 1 / 4, 1), output, target, strict=True)
        pooled = contextual_loss(F.avg_pool2d(output[2], 2), F.avg_pool2d(style[2], 2))
        return {
            "match": 10 * sum(weight * ((a - b).abs() * sample_mask).mean() for weight, a, b in layers) / 2,
            "perceptual": 0.001 * F.mse_loss(output[3], target[3]),
            "contextual": 10
            * (2 * pooled + 4 * contextual_loss(output[3], style[3]) + 8 * contextual_loss(output[4], style[4])),
        }

    def compute_generator_losses(
        self, contents: list[Tensor], photo: Tensor, exemplar: Tensor, is_pseudo: Tensor
    ) -> tuple[Tensors, Tensor]:
        fake, features = self.translator(contents, exemplar)
        aligned = self.translator.photo_encoder(photo)
        discriminator_outputs = self.discriminator(fake, contents)
        terms = {
            "align": 10 * sum(F.l1_loss(feature, aligned) for feature in features),
            **self.compute_vgg_losses(self.vgg(fake), self.vgg(photo), self.vgg(exemplar), is_pseudo),
            "adversarial": -10 * sum(features[-1].mean() for features in discriminator_outputs) / 2,
        }
        if self.model_config.discriminator_match_weight:
            scales = zip(discriminator_outputs, self.discriminator(photo, contents), strict=True)
            distance = sum(F.l1_loss(a[i], b[i].detach()) for a, b in scales for i in range(4)) / 2
            terms["discriminator_match"] = self.model_config.discriminator_match_weight * distance
        return terms, fake.detach()

    def compute_discriminator_losses(self, contents: list[Tensor], real: Tensor, fake: Tensor) -> Tensors:
        return {
            "real": 10 * sum(F.relu(1 - features[-1]).mean() for features in self.discriminator(real, contents)) / 2,
            "fake": 10 * sum(F.relu(1 + features[-1]).mean() for features in self.discriminator(fake, contents)) / 2,
        }

    def step_optimizer(self, name: str, optimizer: torch.optim.Adam, terms: Tensors) -> Tensors:
        self.scaler.scale(sum(terms.values())).backward()
        self.scaler.step(optimizer)
        self.networks.zero_grad()
        return {f"{name}/{key}": term.detach() for key, term in terms.items()}

    def prepare_inputs(self, batch: Tensors, step: int) -> Tensors:
        memory_format = self.config.memory_format
        return {key: x.contiguous(memory_format=memory_format) if x.ndim == 4 else x for key, x in batch.items()}

    def run_updates(self, inputs: Tensors) -> Tensors:
        config, photo, exemplar = self.model_config, inputs["photo"], inputs["exemplar"]
        contents = [inputs[f"content{index}"] for index in range(len(config.content_channels))]
        real = photo if config.conditional_discriminator or config.discriminator_match_weight else exemplar
        for module in self.networks.modules():
            if isinstance(module, SpectralConv):
                module.run_power_iteration()
        self.discriminator.requires_grad_(not self.config.freeze_networks)
        with self.autocast():
            terms, fake = self.compute_generator_losses(contents, photo, exemplar, inputs["is_pseudo"])
        losses = self.step_optimizer("generator", self.optimizers[0], terms)
        self.discriminator.requires_grad_(True)
        with self.autocast():
            terms = self.compute_discriminator_losses(contents, real, fake)
        losses |= self.step_optimizer("discriminator", self.optimizers[1], terms)
        self.scaler.update()
        return losses
