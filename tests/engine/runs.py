"""Tiny runs with seeded weights, and input images for them."""

import numpy as np
import torch
from PIL import Image

from allaprima.engine.data.demo import load_demo_photo
from allaprima.engine.registry import get_model_spec
from allaprima.engine.settings import validate_settings
from allaprima.engine.settings.stored import MODEL_FILE
from allaprima.engine.storage.model import StoredModel, save_model
from tests.seeded import create_weight

DOMAINS = ["cat", "dog", "<script>"]
EDGES, PICTURE = {"kind": "edges"}, {"kind": "picture"}
MASK = {"kind": "mask", "classes": [{"id": value, "colour": f"#{value * 0x010101:06x}"} for value in (0, 3, 7)]}


def write_seeded_run(directory, inputs, **values):
    settings = validate_settings({"width": 1 / 16, **values})
    recipe_class = get_model_spec(settings.model).recipe_class
    with torch.device("meta"):
        shapes = recipe_class.build_network(settings, recipe_class.INFO_CLASS(**inputs)).state_dict()
    weights = {name: create_weight(name, value.shape).float() for name, value in shapes.items()}
    for name in weights:
        if settings.model == "cfft" and weights[name].ndim == 4:
            weights[name] /= 3  # or SPADE's products grow from block to block and saturate the output
        elif name.endswith("gamma"):  # the scale of MUNIT's layer norm
            weights[name] += 1
        elif name.endswith("to_rgb.weight"):
            weights[name] /= 3
        elif weights[name].ndim == 3:  # a layer for each domain, whose outputs `create_weight` counts in the fan-in
            weights[name] *= weights[name].shape[1] ** 0.5
    directory.mkdir(parents=True, exist_ok=True)
    save_model(directory / MODEL_FILE, StoredModel.from_weights(weights, settings, inputs, 7))
    return directory


def write_stargan_run(directory, size=32):
    return write_seeded_run(directory, {"domains": DOMAINS}, model="bottleneck", size=size)


def write_munit_run(directory):
    return write_seeded_run(directory, {"domains": DOMAINS[:2]}, model="munit", size=64)


def write_cfft_run(directory, *content, **values):
    return write_seeded_run(
        directory, {"content": list(content)}, **{"model": "cfft", "size": 64, "hiformer": ["4x1"]} | values
    )


def create_photo(number, width=48, height=48):
    left, top = np.random.default_rng(number).integers(0, 150, 2)
    photo = load_demo_photo(("chelsea", "coffee")[number % 2])
    return photo.resize((width, height), box=(left, top, left + 150, top + 150))


def create_mask(number, width=48, height=48, classes=(0, 3, 7)):
    cells = np.random.default_rng(number).choice(np.array(classes, np.uint8), (4, 4))
    return Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST)


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path
