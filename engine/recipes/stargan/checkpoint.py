"""Imports the checkpoints of clovaai/stargan-v2."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from allaprima.engine.errors import UsageError
from allaprima.engine.inference.official import read_state_dicts, wrap_layout_errors
from allaprima.engine.settings import validate_settings
from allaprima.engine.storage.files import select_by_prefix
from allaprima.engine.storage.model import StoredModel
from allaprima.models.stargan.networks import LATENT_DIM, STYLE_DIM, Discriminator
from allaprima.models.stargan.official import convert_official_weights

REQUIRED_NETWORKS = ("generator", "mapping_network", "style_encoder")


def import_checkpoint(
    path: Path, domains: Sequence[str], size: int | None = None
) -> tuple[StoredModel, dict[str, Tensor]]:
    """Return the model, with inferred size and width, and the discriminator's weights if the checkpoint has them."""
    networks = read_state_dicts(path)
    if missing := [name for name in REQUIRED_NETWORKS if name not in networks]:
        raise UsageError(
            f"{path} has no weights of a {missing[0]}; pass StarGAN v2's NNNNNN_nets_ema.ckpt, or another --model"
        )
    level_count = _count_keys(networks["style_encoder"], r"shared\.\d+\.conv1\.weight")
    if level_count and _count_keys(networks["generator"], r"encode\.\d+\.conv1\.weight") == level_count + 1:
        raise UsageError(
            f"{path} has the CelebA-HQ layout, whose generator needs a face landmark network (w_hpf > 0). "
            "Only the AFHQ layout (w_hpf = 0) can be imported"
        )
    domain_count = _count_keys(networks["style_encoder"], r"unshared\.\d+\.weight")
    if domain_count and domain_count != len(domains):
        raise UsageError(f"{path} has {domain_count} domains, but --domains names {len(domains)}")

    step = int(match[0]) if (match := re.match(r"\d+(?=_nets)", path.name)) else 0
    with wrap_layout_errors(path, "StarGAN v2's AFHQ layout"):
        weights = _pad_codes(convert_official_weights(networks))
        width = len(networks["mapping_network"]["shared.0.weight"]) / 512
        settings = validate_settings({"model": "stargan2", "size": 4 << level_count, "width": width})
        model_weights = select_by_prefix(weights, "model")
        model: StoredModel = StoredModel.from_weights(model_weights, settings, {"domains": list(domains)}, step)
        if discriminator_weights := select_by_prefix(weights, "discriminator"):
            with torch.device("meta"):  # validates the keys and the shapes
                Discriminator(settings.size, len(domains), width).load_state_dict(discriminator_weights, assign=True)
    if size not in (None, settings.size):
        raise UsageError(f"{path} has layers for {settings.size} px, but --size is {size}")
    return model, {name: weight for name, weight in weights.items() if name.startswith("discriminator.")}


def _pad_codes(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Extend a shorter latent or style code with components whose weights are zero, which changes no output."""
    latent_dim = weights["model.mapping.shared.0.weight"].size(-1)
    style_dim = weights["model.decoder.modulation.weight"].size(-1)
    for flag, length, limit in (("latent_dim", latent_dim, LATENT_DIM), ("style_dim", style_dim, STYLE_DIM)):
        if length > limit:
            raise ValueError(f"it was trained with --{flag} {length}, and the limit is {limit}")
    style_padding = (0, STYLE_DIM - style_dim)
    paddings: dict[str, tuple[int, ...]] = {
        "model.mapping.shared.0.weight": (0, LATENT_DIM - latent_dim),
        "model.decoder.modulation.weight": style_padding,
    }
    for head in ("model.mapping.head", "model.style_encoder.head"):
        paddings |= {f"{head}.weight": (0, 0, *style_padding), f"{head}.bias": style_padding}
    return weights | {name: F.pad(weights[name], padding) for name, padding in paddings.items()}


def _count_keys(state: dict[str, Tensor], pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, key)) for key in state)
