"""Pretrained VGG weights, from the Hugging Face hub or a file. There is no fallback to random ones."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from allaprima.engine.data.demo import load_calibration_batch
from allaprima.engine.errors import UsageError
from allaprima.engine.pretrained.state_dicts import load_state_dict_file
from allaprima.engine.pretrained.weights import HubFile, WeightsFile, load_weights
from allaprima.models.cfft.vgg import DEPTHS, VGG, detect_architecture, list_convolutions

HINT = (
    "Pass --vgg FILE with torchvision's VGG-19 or VGG-16 weights without batch norm, such as "
    "https://download.pytorch.org/models/vgg19-dcbb9e9d.pth, or --vgg vgg19 or vgg16 to download them."
)


def load_vgg(source: str | Path) -> VGG:
    """Load the frozen network named "vgg19" or "vgg16", or the one in the file `source`."""
    return VGG(load_vgg_weights(source))


def load_vgg_weights(source: str | Path) -> dict[str, Tensor]:
    """Return the convolutions' `features.N.weight` and `features.N.bias`, in float32."""
    if isinstance(source, str) and source in DEPTHS:
        path = load_weights(get_vgg_file(source), Path, hint=HINT)
    else:
        path = Path(source).expanduser()
    if not path.is_file():
        raise UsageError(f"the VGG weights {path} {'are not a file' if path.exists() else 'do not exist'}. {HINT}")
    try:
        weights = read_vgg_file(path)
    except Exception as error:  # the exception type depends on the kind of corruption
        raise UsageError(f"{path} is not a safetensors file or a PyTorch state dict of tensors. {HINT}") from error
    for _, layer, shape in list_convolutions(detect_architecture(weights)):
        for key, expected_shape in ((f"{layer}.weight", shape), (f"{layer}.bias", shape[:1])):
            if key not in weights or weights[key].shape != expected_shape:
                raise UsageError(f"{path} lacks {key} of shape {expected_shape}. {HINT}")
            if not weights[key].isfinite().all():
                raise UsageError(f"{path} is damaged: {key} is not finite")
    return weights


def compute_vgg_digest(source: str | Path) -> str:
    """Return a hash of the weights. They may move between machines, so a resumed run compares it and not their path."""
    digest = hashlib.sha256()
    for weight in load_vgg(source).parameters():
        digest.update(weight.contiguous().numpy().data)
    return digest.hexdigest()[:16]


def compute_layer_gains(vgg: VGG, mean_activations: Sequence[float]) -> Tensor:
    """Return the factors that scale the feature maps of `vgg`, on the CPU, to `mean_activations` on the demo photos."""
    maps = vgg(load_calibration_batch())
    means = torch.stack([x.mean() for x in maps])
    if not (means > 0).all():
        raise UsageError(f"these VGG weights give no features: a layer is zero on every photograph. {HINT}")
    # Rounding makes the gains independent of the summation order, so all ranks compute the same ones.
    return (torch.tensor(mean_activations) / means).bfloat16().float()


def get_vgg_file(name: str) -> WeightsFile:
    """Return torchvision's weights for the network "vgg19" or "vgg16"."""
    repository = f"timm/{name}.tv_in1k"
    return WeightsFile(repository, HubFile(repository))


def read_vgg_file(path: Path) -> dict[str, Tensor]:
    """Read the `features` weights from the state dict of a full network or of its `features` module."""
    if path.suffix.lower() == ".safetensors":
        with safe_open(path, "pt") as file:
            state = {key: file.get_tensor(key) for key in file.keys() if _normalize_key(key)}  # noqa: SIM118
    else:
        state = load_state_dict_file(path)
    return {name: tensor.detach().float() for key, tensor in state.items() if (name := _normalize_key(key))}


def _normalize_key(key: str) -> str | None:
    key = key.removeprefix("module.").removeprefix("features.")
    return f"features.{key}" if key[:1].isdigit() else None
