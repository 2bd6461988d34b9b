"""A trained cascade takes shape from its first input, position from its second and color from the exemplar."""

from itertools import product

import pytest
import torch
from PIL import Image, ImageDraw

from allaprima.engine.data import read_tensor
from allaprima.engine.settings import resolve_settings
from allaprima.engine.storage.model import load_model
from allaprima.engine.training.loop import train

SHAPES = [(14, 5), (5, 14)]  # half the width and height of a bar
POSITIONS = [(19, 19), (45, 19), (19, 45), (45, 45)]
COLORS = ["red", "lime", "blue"]
CASES = list(product(range(2), range(4), range(3)))


def draw_bar(path, shape, position, color):
    (w, h), (x, y), image = shape, position, Image.new("RGB", (64, 64), (64, 64, 64))
    ImageDraw.Draw(image).rectangle((x - w, y - h, x + w - 1, y + h - 1), color)
    path.parent.mkdir(exist_ok=True)
    image.save(path)


def get_file_name(shape, position, color):
    return f"{shape}{position}{color}.png"


def classify_output(image):
    """Return the (shape, position, color) that best matches the foreground, and the fraction that its bar covers."""
    change = image - image.flatten(1).median(1).values[:, None, None]
    mass = change.square().sum(0)

    def compute_coverage(case):
        (w, h), (x, y) = SHAPES[case[0]], POSITIONS[case[1]]
        return mass[y - h : y + h, x - w : x + w].sum() / mass.sum()

    best = max(product(range(2), range(4)), key=compute_coverage)
    return (*best, int((change * mass).sum((1, 2)).argmax())), float(compute_coverage(best))


@pytest.mark.slow
def test_cascade_follows_shape_position_and_color(tmp_path):
    for case in CASES:
        shape, position, color = SHAPES[case[0]], POSITIONS[case[1]], COLORS[case[2]]
        draw_bar(tmp_path / "photos" / get_file_name(*case), shape, position, color)
        draw_bar(tmp_path / "shapes" / get_file_name(*case), shape, (32, 32), "white")
        draw_bar(tmp_path / "positions" / get_file_name(*case), (4, 4), position, "white")
    groups = (",".join(get_file_name(*case) for case in CASES if case[2] == color) for color in range(3))
    (tmp_path / "pairs.csv").write_text("\n".join(groups))
    settings = resolve_settings(
        model="cfft",
        preset="demo",
        data=tmp_path / "photos",
        conditions=[tmp_path / "shapes", tmp_path / "positions"],
        pairs=tmp_path / "pairs.csv",
        out=tmp_path / "run",
        hiformer=["16x1"],
        batch=4,
        steps=2000,
        learning_rate=1e-3,
        compile="off",
    )
    train(settings)

    def read_images(directory, cases):
        return torch.cat([read_tensor(tmp_path / directory / get_file_name(*case), 64) for case in cases])

    # Each exemplar has the other shape, in the opposite corner.
    exemplars = read_images("photos", [(1 - shape, 3 - position, color) for shape, position, color in CASES])
    outputs = load_model(settings.out).network(
        [read_images("shapes", CASES), read_images("positions", CASES)], exemplars
    )
    actual, coverages = zip(*map(classify_output, outputs), strict=True)
    assert list(actual) == CASES
    assert min(coverages) > 0.7
