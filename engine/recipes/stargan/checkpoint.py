"""Imports the checkpoints of clovaai/stargan-v2."""

import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from allaprima.engine.errors import UsageError
from allaprima.engine.inference.official import read_state_dicts, wrap_layout_errors
from allaprima.engine.settings import validate_settings
from allaprima.engine.storage.files import select_by_prefix
from allaprima.engine.storage.model import StoredModel
from allaprima.models.stargan.official import convert_official_weights

REQUIRED_NETWORKS = ("generator", "mapping_network", "style_encoder")


def import_checkpoint(
    path: Path, domains: Sequence[str], size: int | None = None
) -> tuple[StoredModel, dict[str, Tensor]]:
    """Return the model, with inferred size and width, and the discriminator's weights if the checkpoint has them."""
    networks = read_state_dicts(path, (*REQUIRED_NETWORKS, "discriminator"))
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
        weights = convert_official_weights(networks)
        width = len(networks["mapping_network"]["shared.0.weight"]) / 512
        settings = validate_settings({"model": "stargan2", "size": 4 << level_count, "width": width})
        model_weights = select_by_prefix(weights, "model")
        model: StoredModel = StoredModel.from_weights(model_weights, settings, {"domains": list(domains)}, step)
    if size not in (None, settings.size):
        raise UsageError(f"{path} has layers for {settings.size} px, but --size is {size}")
    return model, {name: weight for name, weight in weights.items() if name.startswith("discriminator.")}


def _count_keys(state: dict[str, Tensor], pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, key)) for key in state)
