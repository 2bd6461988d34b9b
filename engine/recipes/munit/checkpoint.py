"""Imports the checkpoints of NVlabs/MUNIT."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from allaprima.engine.errors import UsageError
from allaprima.engine.inference.official import read_state_dicts, wrap_layout_errors
from allaprima.engine.settings import validate_settings
from allaprima.engine.storage.files import select_by_prefix
from allaprima.engine.storage.model import StoredModel
from allaprima.models.munit import Discriminator
from allaprima.models.munit.networks import BASE_CHANNELS
from allaprima.models.munit.official import convert_official_weights
from allaprima.models.official import check_no_keys_remain

# With the keys of the official configuration files.
_GENERATOR_LAYOUT = "MUNIT's default layers (input_dim 3, n_downsample 2, n_res 4, activ relu)"
_DISCRIMINATOR_LAYOUT = "MUNIT's default layers (input_dim 3, n_layer 4, num_scales 3, norm none, activ lrelu)"


def import_checkpoint(
    path: Path, domains: Sequence[str], size: int | None = None
) -> tuple[StoredModel, dict[str, Tensor]]:
    """Return the model in `gen_NNNNNNNN.pt`, and the discriminators' weights if `dis_NNNNNNNN.pt` is beside it.

    The networks are fully convolutional, so the checkpoint does not determine `size`.
    """
    if len(domains) != 2:
        raise UsageError(f"a MUNIT checkpoint has two domains, A and B, but --domains names {len(domains)}")
    match = re.fullmatch(r"gen_(\d+)\.pt", path.name)
    generators = _read_domains(path)
    with wrap_layout_errors(path, _GENERATOR_LAYOUT):
        weights = select_by_prefix(convert_official_weights(generators, {}), "model")
        mlp_dim, style_dim = weights["a.decoder.mlp.0.weight"].shape
        width = len(weights["a.encoder.stem.weight"]) / BASE_CHANNELS
    values = {"model": "munit", "width": width, "style_dim": style_dim, "mlp_dim": mlp_dim}
    discriminators: dict[str, Tensor] = {}
    if match and (sibling := path.with_name(f"dis_{match[1]}.pt")).exists():
        discriminators, values["discriminator_width"] = _import_discriminators(sibling)
    settings = validate_settings(values | ({} if size is None else {"size": size}))
    with wrap_layout_errors(path, _GENERATOR_LAYOUT):
        step = int(match[1]) if match else 0
        return StoredModel.from_weights(weights, settings, {"domains": list(domains)}, step), discriminators


def _import_discriminators(path: Path) -> tuple[dict[str, Tensor], float]:
    """Return the weights and their width, which is independent of the generators'."""
    try:
        states = _read_domains(path)
        with wrap_layout_errors(path, _DISCRIMINATOR_LAYOUT), torch.device("meta"):
            weights = convert_official_weights({}, states)
            width = len(weights["discriminator.a.scales.0.stem.weight"]) / BASE_CHANNELS
            for domain in "ab":  # validates the shapes
                Discriminator(width).load_state_dict(select_by_prefix(weights, f"discriminator.{domain}"), assign=True)
    except UsageError as error:
        raise UsageError(f"{error}. Move that file to another directory to import only the generators") from None
    return weights, width


def _read_domains(path: Path) -> dict[str, dict[str, Tensor]]:
    networks = read_state_dicts(path)
    if not networks.keys() >= {"a", "b"}:
        raise UsageError(f"{path} has no weights under the keys a and b; pass MUNIT's gen_NNNNNNNN.pt")
    with wrap_layout_errors(path, "MUNIT's two domains"):
        check_no_keys_remain("the file", networks.keys() - {"a", "b"})
    return networks
