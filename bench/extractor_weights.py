"""Seeded weights in the layouts of the published HED and Keypoint R-CNN files, which need no download."""

import hashlib
import math
from types import ModuleType

import pytest
import torch
from torch import Tensor
from torchvision.models.detection import keypointrcnn_resnet50_fpn

from allaprima.engine.extractors import poses, sketches

HED_BLOCKS = {1: (64, 2), 2: (128, 2), 3: (256, 3), 4: (512, 3), 5: (512, 3)}  # channel and convolution counts


def install_hed_weights(monkeypatch: pytest.MonkeyPatch) -> dict[str, Tensor]:
    """Save float16 weights under `TORCH_HOME`, make `sketches` accept their hash, and return them as float32."""
    state, generator = {"norm": torch.tensor([120.0, 110, 100]).view(1, 3, 1, 1)}, torch.Generator().manual_seed(0)
    channel_count = 3
    for block, (width, depth) in HED_BLOCKS.items():
        shapes = {f"convs.{index}": (width, width if index else channel_count, 3, 3) for index in range(depth)}
        for layer, shape in (shapes | {"projection": (1, width, 1, 1)}).items():
            gain = (0.05 if layer == "projection" else 1.4) / math.prod(shape[1:]) ** 0.5
            state[f"block{block}.{layer}.weight"] = gain * torch.randn(shape, generator=generator)
            state[f"block{block}.{layer}.bias"] = torch.randn(shape[0], generator=generator)
        channel_count = width
    _install_weights(monkeypatch, sketches, {key: x.half() for key, x in state.items()})
    return {key: x.half().float() for key, x in state.items()}


def install_keypoint_weights(monkeypatch: pytest.MonkeyPatch) -> None:
    """Save weights under `TORCH_HOME` with which `poses` detects one person with all keypoints in every photo."""
    torch.manual_seed(0)
    state = keypointrcnn_resnet50_fpn(weights_backbone=None).state_dict()
    for name in state:
        if name.endswith("bn3.weight"):
            state[name].zero_()  # keeps the untrained activations small
    state["roi_heads.box_predictor.cls_score.bias"][1] = 1e4
    state["roi_heads.keypoint_predictor.kps_score_lowres.bias"][:] = 1e4
    _install_weights(monkeypatch, poses, state)
    monkeypatch.setattr(poses, "MAX_PERSON_COUNT", 1)


def _install_weights(monkeypatch: pytest.MonkeyPatch, extractor_module: ModuleType, state: dict[str, Tensor]) -> None:
    path = extractor_module.WEIGHTS.torch_hub_path
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:  # never replaces downloaded weights
        torch.save(state, file)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setattr(extractor_module, "WEIGHTS", extractor_module.WEIGHTS._replace(sha256=digest))
