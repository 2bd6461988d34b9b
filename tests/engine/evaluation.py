"""Data sets for the tests of evaluation, and pooled colors in place of Inception and DINOv2."""

import itertools

import torch
import torch.nn.functional as F

from allaprima.engine.metrics import evaluator
from tests.engine.runs import DOMAINS, create_photo, save_image

CPU_FP32 = {"device": "cpu", "precision": "fp32"}


class PooledColors(torch.nn.Module):
    network, resizing, image_count = "2×2 colors", "2 px", 0

    def __init__(self):
        super().__init__()
        self.batches = []

    def forward(self, images):
        self.batches.append(images)
        self.image_count += len(images)
        return F.adaptive_avg_pool2d(images / 255, 2).flatten(1)


def mock_feature_networks(monkeypatch):
    """Replace both networks, and return the one that stands for Inception."""
    network = PooledColors()
    monkeypatch.setattr(evaluator, "load_inception", lambda _: network)
    monkeypatch.setattr(evaluator, "load_dinov2", lambda _: PooledColors())
    return network


def write_domain_dataset(root, splits=(("train", 3), ("val", 2)), names=DOMAINS):
    seeds = itertools.count()
    for (split, count), name in itertools.product(splits, names):
        for index in range(count):
            save_image(create_photo(next(seeds)), root / split / name / f"{index}.png")
    return root
