"""`model.safetensors`: the EMA weights, with the settings and data set description that inference needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from allaprima.engine.errors import UsageError
from allaprima.engine.registry import get_model_spec
from allaprima.engine.settings import Settings, validate_settings
from allaprima.engine.settings.stored import DatasetInfo, FileHeader, read_model_header
from allaprima.engine.storage.files import load_tensors, save_tensors, select_by_prefix
from allaprima.engine.storage.hub import download_model, is_hub_id


@dataclass(frozen=True)
class StoredModel[Info: DatasetInfo]:
    network: Any  # from `Recipe.build_network`, in evaluation mode and without gradients
    settings: Settings
    dataset_info: Info
    step: int

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor], settings: Settings, info: Info | dict, step: int) -> Self:
        """Return a model whose parameters share memory with `weights`."""
        recipe_class = get_model_spec(settings.model).recipe_class
        dataset_info = recipe_class.INFO_CLASS.model_validate(info)
        with torch.device("meta"):
            network = recipe_class.build_network(settings, dataset_info)
        network.load_state_dict(weights, assign=True)
        return cls(network.eval().requires_grad_(False), settings, dataset_info, step)


def save_model(path: Path, model: StoredModel, **metadata: Unpack[FileHeader]) -> None:
    metadata |= {"settings": model.settings.dump_fixed(), "inputs": model.dataset_info.to_json()}
    save_tensors(path, model.network.state_dict(), {"kind": "model", "step": model.step, **metadata})


def load_model(path: str | Path) -> StoredModel:
    """Load the EMA weights of a run directory, a model file, a checkpoint or a hub id onto the CPU."""
    file, header = read_model_header(download_model(str(path)) if is_hub_id(path) else Path(path))
    weights, settings = load_tensors(file)[0], validate_settings(header["settings"])
    try:
        if header["kind"] == "checkpoint":
            weights = get_model_spec(settings.model).recipe_class.export_weights(select_by_prefix(weights, "average"))
        return StoredModel.from_weights(weights, settings, header["inputs"], header["step"])
    except (RuntimeError, ValueError):
        raise UsageError(f"{file} is damaged: its weights do not match its settings") from None
