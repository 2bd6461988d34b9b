"""Manifests, saved outputs, and the scores of another system's outputs."""

import csv
import shutil
from dataclasses import replace

import pytest
import torch.nn.functional as F
from PIL import Image

from allaprima.engine.data import read_tensor
from allaprima.engine.errors import UsageError
from allaprima.engine.evaluate import main
from allaprima.engine.inference import load
from allaprima.engine.metrics import similarity
from allaprima.engine.metrics.evaluation import evaluate, write_manifest
from allaprima.engine.storage.results import load_results
from tests.engine.evaluation import CPU_FP32, mock_feature_networks, write_domain_dataset
from tests.engine.runs import DOMAINS, PICTURE, create_photo, save_image, write_cfft_run, write_stargan_run

# The hashes in the names of sampled outputs from before names covered file contents, by source.
FORMER_DIGESTS = {"cat/0": "580778ed9e5a", "cat/1": "8d3cc56a317b", "dog/0": "722a5f4346f3", "dog/1": "b4e9b37df6c0"}


@pytest.fixture(autouse=True)
def inception(monkeypatch):
    return mock_feature_networks(monkeypatch)


@pytest.mark.parametrize("kind", ["stargan", "cfft"])
def test_saved_outputs_give_the_same_results(tmp_path, monkeypatch, kind):
    features = similarity.extract_vgg_features
    monkeypatch.setattr(similarity, "extract_vgg_features", lambda vgg, images: features(vgg, images, size=32))
    data, outputs = write_domain_dataset(tmp_path / "data", names=DOMAINS[1:]), tmp_path / "outputs"
    flags = ["--data", data, "--outputs", 3, "--lpips", "vgg", "--vgg", "vgg16", "--batch", 3, "--device", "cpu"]
    if kind == "stargan":
        run = write_stargan_run(tmp_path / "run")
    else:
        run = write_cfft_run(tmp_path / "run", PICTURE, PICTURE)
        flags += ["--conditions", *(shutil.copytree(data, tmp_path / name) for name in ("poses", "sketches"))]

    def run_evaluation(*arguments):
        main(list(map(str, [run, *flags, *arguments])))
        return load_results(run)

    assert not run_evaluation("--write-manifest", tmp_path / "manifest.csv")
    expected = run_evaluation("--save-outputs", outputs)
    manifest = (outputs / "manifest.csv").read_text()
    assert manifest == (tmp_path / "manifest.csv").read_text()
    rows = list(csv.DictReader(manifest.splitlines()))
    assert sorted(outputs / row["output"] for row in rows) == sorted(outputs.rglob("*.png"))
    model = load(run, device="cpu", precision="fp32")
    for row in (row for row in rows[::3] if row["reference"]):  # the manifest names the inputs of each output
        inputs = model.read([row[key] for key in ("source", "condition1") if key in row], square=True)
        reference = read_tensor(row["reference"], model.size)
        reference = reference.flip(3) if int(row["mirror_reference"]) else reference
        image = next(model.render(inputs, [model.styles(reference, domain=row["target_domain"] or None)]))
        assert F.l1_loss(image, read_tensor(outputs / row["output"], model.size)) < 0.03

    monkeypatch.setattr(type(model), "render", None)
    actual = run_evaluation("--generated", outputs)[len(expected) :]
    assert actual == [replace(result, model=str(outputs), step=0, precision="") for result in expected]


def test_generated_directory_accepts_other_formats_and_rejects_wrong_outputs(tmp_path):
    model, outputs = load(write_stargan_run(tmp_path / "run"), **CPU_FP32), tmp_path / "outputs"
    data = write_domain_dataset(tmp_path / "data", (("train", 2), ("val", 3)), DOMAINS[:2])
    options = {"metrics": ["fid"], "outputs": 1, "styles": "reference"}
    expected = evaluate(model, data, save_outputs=outputs, **options)[-1].value
    first, *others = sorted(outputs.rglob("*.png"))
    for file in (first, *others):
        Image.open(file).resize((96, 96), Image.Resampling.NEAREST).save(file.with_suffix(".BMP"))
    with pytest.raises(UsageError, match=f"more than one file(?s:.)*{first.stem}"):
        evaluate(model, data, generated=outputs, **options)
    for file in (first, *others):
        file.unlink()
    data = data.rename(tmp_path / "moved")
    assert evaluate(model, data, generated=outputs, **options)[-1].value == pytest.approx(expected, rel=0.02)

    with pytest.raises(UsageError, match="lacks 6 of the 12 outputs"):
        evaluate(model, data, generated=outputs, **options | {"styles": None})
    first.with_suffix(".BMP").write_bytes(b"")
    with pytest.raises(UsageError, match=first.stem):
        evaluate(model, data, generated=outputs, **options)
    (data / "val" / "dog" / "0.png").rename(data / "val" / "dog" / "9.png")  # changes the pairs
    with pytest.raises(UsageError, match="lacks 6 of the 6 outputs"):
        evaluate(model, data, generated=outputs, **options)


def test_outputs_and_manifest_replace_no_file(tmp_path):
    run, data = write_stargan_run(tmp_path / "run"), write_domain_dataset(tmp_path / "data")
    model = load(run)
    for directory, message in ((run, "new or empty directory"), (data / "outputs", "is inside")):
        with pytest.raises(UsageError, match=message):
            evaluate(model, data, ["leakage"], save_outputs=directory)
    with pytest.raises(UsageError, match="exists; choose another name"):
        write_manifest(model, data, run / "model.safetensors")
    assert [file.name for file in run.iterdir()] == ["model.safetensors"] and not (data / "outputs").exists()


@pytest.mark.parametrize(
    ("changed_directory", "missing_count"), [("data", 2), ("poses", 1)], ids=["photo_and_reference", "condition"]
)
def test_outputs_of_other_images_with_equal_names_are_rejected(tmp_path, changed_directory, missing_count):
    data = write_domain_dataset(tmp_path / "data", [("train", 2), ("val", 3)], ["cat"])
    options = {"metrics": ["fid"], "conditions": [shutil.copytree(data, tmp_path / "poses")]}
    model, outputs = load(write_cfft_run(tmp_path / "run", PICTURE), **CPU_FP32), tmp_path / "outputs"
    evaluate(model, data, save_outputs=outputs, **options)
    save_image(create_photo(99), tmp_path / changed_directory / "val/cat/0.png")
    with pytest.raises(UsageError, match=f"lacks {missing_count} of the 3 outputs"):
        evaluate(model, data, generated=outputs, **options)


def test_outputs_with_former_names_are_verified_through_their_manifest(tmp_path):
    model, outputs = load(write_stargan_run(tmp_path / "run"), **CPU_FP32), tmp_path / "outputs"
    data = write_domain_dataset(tmp_path / "data", [("", 2)], DOMAINS[:2])
    options = {"metrics": ["fid"], "outputs": 1, "styles": "sampled"}
    expected = evaluate(model, data, save_outputs=outputs, **options)[-1].value
    manifest = (outputs / "manifest.csv").read_text()
    for file in list(outputs.rglob("*.png")):
        source_name = f"{file.parent.parent.name}/{file.name[0]}"
        former_name = f"{file.name[0]}-0-{FORMER_DIGESTS[source_name]}.png"
        file.rename(file.with_name(former_name))
        manifest = manifest.replace(file.name, former_name)
    (outputs / "manifest.csv").write_text(manifest)
    assert evaluate(model, data, generated=outputs, **options)[-1].value == expected

    other = shutil.copytree(data, tmp_path / "other")
    save_image(create_photo(99), other / "cat/0.png")
    with pytest.raises(UsageError, match="lacks 1 of the 4 outputs"):
        evaluate(model, other, generated=outputs, **options)
    (outputs / "manifest.csv").unlink()
    with pytest.raises(UsageError, match="lacks 4 of the 4 outputs"):
        evaluate(model, data, generated=outputs, **options)
