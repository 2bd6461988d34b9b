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


def import_checkpoint(
    path: Path, domains: Sequence[str], size: int | None = None
) -> tuple[StoredModel, dict[str, Tensor]]:
    """Return the model in `gen_NNNNNNNN.pt`, and the discriminators' weights if `dis_NNNNNNNN.pt` is beside it.

    The networks are fully convolutional, so the checkpoint does not determine `size`.
    """
    if len(domains) != 2:
        raise UsageError(f"a MUNIT checkpoint has two domains, A and B, but --domains names {len(domains)}")
    generators, discriminators = _read_domains(path), {}
    match = re.fullmatch(r"gen_(\d+)\.pt", path.name)
    layout = "MUNIT's Edges2Shoes layout"
    with wrap_layout_errors(path, layout):
        weights = select_by_prefix(convert_official_weights(generators, {}), "model")
        width = len(weights["a.encoder.stem.weight"]) / BASE_CHANNELS
        settings = validate_settings({"model": "munit", "width": width} | ({} if size is None else {"size": size}))
        step = int(match[1]) if match else 0
        model: StoredModel = StoredModel.from_weights(weights, settings, {"domains": list(domains)}, step)
    if match and (sibling := path.with_name(f"dis_{match[1]}.pt")).exists():
        states = _read_domains(sibling)
        with wrap_layout_errors(sibling, layout), torch.device("meta"):
            discriminators = convert_official_weights({}, states)
            for domain in "ab":  # validates the shapes
                state = select_by_prefix(discriminators, f"discriminator.{domain}")
                Discriminator(width).load_state_dict(state, assign=True)
    return model, discriminators


def _read_domains(path: Path) -> dict[str, dict[str, Tensor]]:
    networks = read_state_dicts(path, ("a", "b"))
    if len(networks) < 2:
        raise UsageError(f"{path} has no weights under the keys a and b; pass MUNIT's gen_NNNNNNNN.pt")
    return networks
