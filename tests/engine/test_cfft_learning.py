"""With default settings, CFFT-GAN takes the layout from its content inputs and the color from the exemplar."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from allaprima.engine.data import read_tensor
from allaprima.engine.inference import load
from allaprima.engine.settings import resolve_settings
from allaprima.engine.training.loop import train

TRAIN_COUNT, TEST_COUNT = 96, 12
KINDS = ("photos", "masks", "windows", "ledges")


def write_facade(directory, seed):
    """Write a wall of a random color with dark windows and bright ledges, its mask, and a drawing of each class."""
    random = np.random.default_rng(seed)
    labels = np.zeros((64, 64), np.uint8)
    for top in random.choice(np.arange(0, 64, 4), 3, replace=False):
        labels[top : top + 3] = 2
    for top, left, height, width in zip(*random.integers(0, 56, (2, 9)), *random.integers(5, 11, (2, 9)), strict=True):
        labels[top : top + height, left : left + width] = 1
    photo = random.uniform(60, 190, 3) * np.array([1, 0.35, 1.3])[labels][..., None] + random.normal(0, 3, (64, 64, 1))
    for kind, pixels in zip(KINDS, (photo.clip(0, 255), labels, 255 * (labels == 1), 255 * (labels == 2)), strict=True):
        (directory / kind).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / kind / f"{seed}.png")


def extract_detail(images):
    luminance = F.avg_pool2d(images.mean(1, keepdim=True), 2)
    return F.normalize((luminance - F.avg_pool2d(luminance, 7, 1, 3, count_include_pad=False)).flatten(1), dim=1)


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [["masks"], ["photos"], ["windows", "ledges"]], ids=["masks", "edges", "cascade"])
def test_default_settings_follow_content_and_exemplar(tmp_path, inputs):
    for seed in range(TRAIN_COUNT + TEST_COUNT):
        write_facade(tmp_path / ("test" if seed < TEST_COUNT else "data"), seed)
    directories = [tmp_path / "data" / kind for kind in inputs]
    contents = {"masks": {"masks": directories[0]}, "photos": {}, "windows": {"conditions": directories}}[inputs[0]]
    size = {"size": 64, "width": 1 / 8, "steps": 400, "vgg": "vgg16"}
    train(resolve_settings(model="cfft", data=tmp_path / "data/photos", out=tmp_path / "run", **size, **contents))

    model, paths = load(tmp_path / "run"), {kind: sorted((tmp_path / "test" / kind).iterdir()) for kind in KINDS}
    sources, *conditions = (paths[kind] for kind in inputs)
    exemplar_paths = [*paths["photos"][1:], paths["photos"][0]]
    images = np.stack(model.translate(sources, exemplar_paths, conditions=conditions))
    outputs = torch.from_numpy(images).movedim(3, 1) / 127.5 - 1
    photos, exemplars = (
        torch.cat([read_tensor(path, 64) for path in each]) for each in (paths["photos"], exemplar_paths)
    )
    content_layout, exemplar_layout = (
        (extract_detail(outputs) * extract_detail(x)).sum(1).mean() for x in (photos, exemplars)
    )
    colors = exemplars.mean((2, 3))
    color_r2 = 1 - F.mse_loss(outputs.mean((2, 3)), colors) / colors.var(0, correction=0).mean()
    print(f"content layout {content_layout:.2f}, exemplar layout {exemplar_layout:.2f}, color {color_r2:.2f}")
    assert content_layout >= 0.4 and exemplar_layout <= 0.1 and color_r2 >= 0.8
