"""The ignored class of masks, and classes that occur in no training mask."""

import contextlib

import numpy as np
import pytest
import torch
from PIL import Image

from allaprima.engine.data import ContentSpec, ExemplarData, batches, read_content
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load
from allaprima.engine.metrics.similarity import SEMANTIC_LAYERS, compute_semantic_score
from allaprima.engine.recipes.cfft.dataset import scan_training_data
from allaprima.engine.settings import resolve_settings
from tests.engine.runs import MASK, create_mask, create_photo, save_image, write_seeded_run

PALETTE = [0, 0, 0, 128, 0, 0, 224, 224, 192]


def write_masks(root, masks):
    for name, mask in masks.items():
        save_image(create_photo(0, *mask.size), root / "photos" / name)
        save_image(mask, root / "masks" / name)
    return root / "photos"


def resolve_mask_settings(root, **values):
    return resolve_settings(model="cfft", data=root / "photos", masks=root / "masks", size=64, **values)


@pytest.mark.parametrize(
    ("mode", "values", "flag", "channel_count"),
    [
        ("L", (255, 3, 7), "255", 2),
        ("L", (0, 3, 7), "0", 2),
        ("L", (255, 0), "255", 1),
        ("P", (1, 0, 2), "1", 2),
        ("RGB", (2, 0, 1), "#E0E0C0", 2),
    ],
)
def test_ignored_pixels_are_zero_in_every_channel(tmp_path, mode, values, flag, channel_count):
    mask = create_mask(0, 64, 64, values)
    is_ignored = torch.from_numpy(np.asarray(mask) == values[0])
    if mode != "L":
        mask.putpalette(PALETTE)
    photos = write_masks(tmp_path, {"1.png": mask.convert(mode)})
    data, _ = scan_training_data(resolve_mask_settings(tmp_path, mask_ignore=flag), photos, None)
    spec = ContentSpec.model_validate(data.content[0].model_dump(mode="json"))
    content = read_content(spec, tmp_path / "masks/1.png", 64)
    assert content.shape == (1, channel_count, 64, 64) and content.flatten(2).any(2).all()
    assert torch.equal(content.sum(1)[0], (~is_ignored).float())
    assert torch.equal(data.load_preview(1, "cpu")["content0"], content)
    with contextlib.closing(batches(data, seed=0, batch=1, steps=[1])) as iterator:
        assert next(iterator)["content0"].sum(1).unique().tolist() == [0, 1]


@pytest.mark.parametrize(("value", "message"), [(9, "occurs in no mask; their classes are 3"), (3, "no other class")])
def test_invalid_ignore_value_is_an_error(tmp_path, value, message):
    photos = write_masks(tmp_path, {"1.png": Image.new("L", (8, 8), 3)})
    with pytest.raises(UsageError, match=message):
        ExemplarData.scan(photos, 64, tmp_path / "masks", mask_ignore=value)
    with pytest.raises(UsageError, match="must be a class id"):
        resolve_mask_settings(tmp_path, mask_ignore="void")


def test_semantic_score_does_not_depend_on_ignoring_a_class():
    torch.manual_seed(0)
    output, target = ({layer: torch.rand(1, 5, 4, 4) for layer in SEMANTIC_LAYERS} for _ in range(2))
    masks = torch.eye(3)[torch.randint(3, (1, 8, 8))].permute(0, 3, 1, 2)
    torch.testing.assert_close(*(compute_semantic_score(output, target, x) for x in (masks[:, :2], masks)))


def test_training_names_classes_that_occur_only_in_validation(tmp_path, caplog):
    masks = {"train/1.png": create_mask(0, classes=(0, 7)), "val/2.png": create_mask(0, classes=(0, 3, 255))}
    photos = write_masks(tmp_path, masks)
    assert scan_training_data(resolve_mask_settings(tmp_path, mask_ignore=255), photos, None)[1] == [1]
    assert f"(1):\n  class 3, as in {tmp_path / 'masks/val/2.png'}" in caplog.text


def test_translation_names_untrained_classes_once(tmp_path, caplog):
    inputs = {"content": [MASK], "untrained_classes": [1]}
    model = load(write_seeded_run(tmp_path / "run", inputs, model="cfft", size=64, hiformer=["4x1"]), device="cpu")
    for number, classes in enumerate([(0, 7), (0, 3), (3, 7)]):
        model.read([save_image(create_mask(0, classes=classes), tmp_path / f"{number}.png")])
    assert caplog.messages == [f"warning: {tmp_path / '1.png'} has class 3, which occurred in no training mask"]
