"""Training, translation and evaluation from photos alone, with a substitute for the detectors."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from allaprima.engine import translate
from allaprima.engine.data import read_image, read_tensor
from allaprima.engine.errors import UsageError
from allaprima.engine.extractors.base import ExtractorUnavailableError
from allaprima.engine.inference import load
from allaprima.engine.metrics.evaluation import evaluate
from allaprima.engine.prepare.extract import write_content
from allaprima.engine.recipes.cfft.dataset import scan_training_data
from allaprima.engine.settings import resolve_settings
from tests.engine.extractors.helpers import SolarizingExtractor, write_photos
from tests.engine.runs import EDGES, PICTURE, create_photo, write_cfft_run, write_stargan_run
from tests.engine.training import run_training

pytestmark = pytest.mark.usefixtures("batch_sizes")
CPU = torch.device("cpu")
SKETCHES, HEAD_POSE = (PICTURE | {"extractor": name} for name in ("sketches", "head-pose"))


def scan_photos(directory, pairs=None, **values):
    settings = resolve_settings(model="cfft", data=directory, size=64, device="cpu", **values)
    return scan_training_data(settings, directory, pairs)[0]


def load_run(directory, *content, **options):
    return load(write_cfft_run(directory / "run", *content), device="cpu", precision="fp32", **options)


def test_cascade_trains_translates_and_evaluates_from_photos(tmp_path, batch_sizes, caplog):
    photos = write_photos(tmp_path / "photos", "1.png", "2.png", "3.png", "empty.png")
    values = {"model": "cfft", "preset": "celeba-hq", "extractors": ["head-pose"], "hiformer": ["4x1"]}
    run = run_training(photos, tmp_path / "run", size=64, vgg="vgg16", steps=1, **values)
    assert f"person (1):\n  {photos / 'empty.png'}" in caplog.text
    model = load(run, device="cpu", precision="fp32")
    assert [spec.extractor for spec in model.specs] == ["face-edges", "head-pose"]
    assert evaluate(model, photos, ["leakage"])[0].generated == 9
    assert len(batch_sizes) == 4 + 3  # evaluation reads the cache

    with pytest.raises(UsageError, match=r"empty\.png: face-edges detected no face"):
        translate.main([str(run), f"--source={photos}", f"--reference={photos / '1.png'}", f"--out={tmp_path / 'out'}"])
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["1.png", "2.png", "3.png"]
    with pytest.raises(UsageError, match="takes 0 --conditions"):
        evaluate(model, photos, ["leakage"], conditions=[tmp_path / "out"])


def test_cache_follows_the_contents_of_photos(tmp_path, batch_sizes):
    photos = write_photos(tmp_path / "photos", "1.png", "2.png", "empty.png")
    data = scan_photos(photos, preset="afhq")
    assert "2 training images with sketches" in data.describe()
    moved = shutil.move(photos, tmp_path / "moved")
    assert scan_photos(moved, preset="afhq").fingerprint == data.fingerprint and len(batch_sizes) == 3
    create_photo(9).save(moved / "1.png")
    modified = scan_photos(moved, preset="afhq")
    assert modified.fingerprint != data.fingerprint and len(batch_sizes) == 4
    expected = ImageOps.solarize(create_photo(9).resize((64, 64), Image.Resampling.BICUBIC))
    assert np.array_equal(read_image(modified.content_files[moved / "1.png"][0]), expected)
    shutil.rmtree(tmp_path / "cache")
    assert scan_photos(moved, preset="afhq").fingerprint == modified.fingerprint


def test_undetected_photos_leave_their_pairs_and_poses_are_not_flipped(tmp_path):
    photos = write_photos(tmp_path / "photos", "1.png", "2.png", "3.png", "empty.png")
    (tmp_path / "pairs.csv").write_text("1,2\n3,empty\n")
    data = scan_photos(photos, tmp_path / "pairs.csv", preset="deepfashion")
    assert data.paired_files == {photos / "1.png": [photos / "2.png"], photos / "2.png": [photos / "1.png"]}
    assert (data.sample_batch(0, 1, 64, slice(None)).affine_matrices[:64, 0, 0] > 0).all()


def test_split_without_detections_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="any of the 1 val photos"):
        scan_photos(write_photos(tmp_path / "photos", "train/1.png", "val/empty.png"), preset="celeba-hq")


def test_photos_drawings_and_extracted_files_give_the_same_input(tmp_path):
    photo = write_photos(tmp_path / "photos", "1.png") / "1.png"
    write_content("sketches", photo.parent, tmp_path / "sketches", 64, CPU)
    extracted, model = tmp_path / "sketches/1.png", load_run(tmp_path, SKETCHES)
    expected = read_tensor(extracted, (64, 96))
    for source in (photo, Image.open(photo), read_tensor(photo, (48, 72))[0], extracted, Image.open(extracted)):
        assert torch.equal(model.read([source])[0], expected)
    drawing, drawn_model = read_image(extracted), load_run(tmp_path, SKETCHES, drawn=True)
    for source in (drawing, ImageOps.invert(drawing), expected[0]):
        assert torch.equal(drawn_model.read([source])[0], expected)
    with pytest.raises(UsageError, match="extracted as sketches; expected a photo or head-pose"):
        load_run(tmp_path, HEAD_POSE).read([extracted])


def test_conditions_default_to_the_source_photo(tmp_path):
    model, source, driver = load_run(tmp_path, SKETCHES, HEAD_POSE), create_photo(0), create_photo(1)
    content, default = model.read([source])
    assert torch.equal(content, default)
    assert torch.equal(model.read([source, driver])[1], model.read([driver])[0])
    with pytest.raises(UsageError, match=r"1\.png: condition"):
        model.read([source, write_photos(tmp_path, "1.png") / "1.png"])
    for other in (load_run(tmp_path, SKETCHES, HEAD_POSE, drawn=True), load_run(tmp_path, PICTURE, HEAD_POSE)):
        with pytest.raises(UsageError, match="takes 1 conditions"):
            other.translate(source, driver)


@pytest.mark.parametrize(("mode", "background", "color"), [("L", 0, 255), ("L", 235, 90), ("LA", (0, 0), (0, 255))])
def test_drawn_lines_replace_canny_edges(tmp_path, mode, background, color):
    drawing, expected = Image.new(mode, (512, 256), background), torch.zeros(1, 1, 64, 128)
    ImageDraw.Draw(drawing).line([(0, 41), (511, 41)], color)
    expected[:, :, 10] = 1
    model = load_run(tmp_path, EDGES, drawn=True)
    assert torch.equal(model.read([drawing])[0], expected)
    assert torch.equal(model.read([expected[0]])[0], expected)


def test_drawn_does_not_apply_to_domain_models(tmp_path):
    with pytest.raises(UsageError, match="--drawn does not apply"):
        translate.main([str(write_stargan_run(tmp_path)), "--source=x", "--out=y", "--drawn"])


def test_unavailable_extractor_is_reported_once(tmp_path, monkeypatch):
    calls, photos = [], write_photos(tmp_path / "photos", "1.png", "2.png", "3.png")

    def fail_to_load(*_):
        calls.append(None)
        raise ExtractorUnavailableError("no weights")

    monkeypatch.setattr(SolarizingExtractor, "__init__", fail_to_load)
    run = write_cfft_run(tmp_path / "run", SKETCHES)
    with pytest.raises(ExtractorUnavailableError, match=r"^no weights$"):
        translate.main([str(run), f"--source={photos}", f"--reference={photos / '1.png'}", f"--out={tmp_path / 'out'}"])
    assert len(calls) == 1
