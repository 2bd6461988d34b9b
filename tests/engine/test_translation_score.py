"""Scores simulated systems with the pretrained DINOv2, on textured discs whose correct translation is known."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from allaprima.engine.data.demo import load_demo_photo
from allaprima.engine.inference import load
from allaprima.engine.metrics import probe
from allaprima.engine.metrics.evaluation import evaluate, write_manifest
from allaprima.engine.settings import resolve_settings
from tests.engine.runs import MASK, save_image, write_cfft_run, write_stargan_run

SIZE = 64
TEXTURES = {"cat": load_demo_photo("brick"), "dog": load_demo_photo("gravel")}


def create_disc(content_seed):
    center, (y, x) = np.random.default_rng([0, content_seed]).uniform(18, 46, 2), np.mgrid[:SIZE, :SIZE]
    return np.hypot(y - center[0], x - center[1]) < 26


def render_image(content_seed, style_seed, domain):
    """The content is the disc's position, the style is its color, and the domain is its texture."""
    top, left = np.random.default_rng([1, content_seed]).integers(0, 300, 2)
    texture = np.asarray(TEXTURES[domain])[top : top + 2 * SIZE : 2, left : left + 2 * SIZE : 2, 0]
    brightness = create_disc(content_seed) * (0.7 + 0.12 * (texture - texture.mean()) / texture.std()).clip(0, 1)
    color = np.random.default_rng([2, style_seed]).uniform(70, 255, 3)
    return Image.fromarray((brightness[..., None] * color).astype(np.uint8))


def tint_image(image, reference):
    tensors = (torch.from_numpy(np.array(x.convert("RGB"))).permute(2, 0, 1)[None] for x in (image, reference))
    return Image.fromarray(probe.tint_images(*tensors)[0].permute(1, 2, 0).numpy())


SYSTEMS = {  # functions of the source file, the reference file and the target domain
    "correct": lambda source, reference, domain: render_image(int(source.stem), int(reference.stem), domain),
    "blurred": lambda *row: SYSTEMS["correct"](*row).filter(ImageFilter.GaussianBlur(0.7)),
    "tinted source": lambda source, reference, _: tint_image(Image.open(source), Image.open(reference)),
    "blurred tinted source": lambda *row: SYSTEMS["tinted source"](*row).filter(ImageFilter.GaussianBlur(2)),
    "reference": lambda source, reference, _: Image.open(reference),
    "ignores source": lambda _, reference, domain: render_image(999, int(reference.stem), domain),
    "ignores reference": lambda source, _, domain: render_image(int(source.stem), 999, domain),
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """The training split has four times as many images of one domain as of the other."""
    root, seeds = tmp_path_factory.mktemp("discs"), iter(range(100))
    for split, domain, count in [("train", "cat", 12), ("train", "dog", 3), ("val", "cat", 4), ("val", "dog", 4)]:
        for _, seed in zip(range(count), seeds, strict=False):
            save_image(render_image(seed, seed, domain), root / "photos" / split / domain / f"{seed}.png")
            mask = Image.fromarray(create_disc(seed) * np.uint8(7))
            save_image(mask, root / "masks" / split / domain / f"{seed}.png")
    return root


def score_systems(model, data, directory, names, metrics, **options):
    write_manifest(model, data, directory / "manifest.csv", metrics, **options)
    rows, scores = list(csv.DictReader((directory / "manifest.csv").read_text().splitlines())), {}
    for name in names:
        for row in rows:
            image = SYSTEMS[name](Path(row["source"]), Path(row["reference"]), row["target_domain"] or "cat")
            save_image(image, directory / name / row["output"])
        results = evaluate(model, data, metrics, generated=directory / name, **options)
        scores[name] = {result.metric: result.value for result in results if not result.source_domain}
    return scores


@pytest.mark.parametrize("kind", ["domains", "exemplars"])
def test_only_a_translation_has_a_high_score(dataset, tmp_path, kind):
    if kind == "domains":
        model, options = load(write_stargan_run(tmp_path / "run", SIZE)), {}
    else:
        model, options = load(write_cfft_run(tmp_path / "run", MASK)), {"masks": dataset / "masks"}
    results = score_systems(model, dataset / "photos", tmp_path, SYSTEMS, ["translation_score"], **options)
    scores = {name: values["translation_score"] for name, values in results.items()}
    assert min(scores.pop("correct"), scores.pop("blurred")) > 0.3
    assert max(scores.values()) < 0.1, scores
    assert results["tinted source"]["domain_shift"] < 0 and scores["reference"] < 1e-6
    assert results["tinted source"]["leakage"] < 0.5  # which that score alone would accept


def test_accuracy_and_kid_detect_the_domain_despite_imbalance(dataset, tmp_path):
    model, metrics = load(write_stargan_run(tmp_path / "run", SIZE)), ["domain_accuracy", "kid_dinov2"]
    options = {"outputs": 1, "styles": "reference"}
    correct, tinted = score_systems(
        model, dataset / "photos", tmp_path, ["correct", "tinted source"], metrics, **options
    ).values()
    assert (correct["domain_accuracy"], tinted["domain_accuracy"], tinted["real_accuracy"]) == (1, 0, 1)
    assert tinted["kid_dinov2"] > 5 * abs(correct["kid_dinov2"])


def test_probe_gives_a_rare_domain_the_same_accuracy():
    generator, means = torch.Generator().manual_seed(0), 3 + torch.eye(2, 16) * 2

    def sample_features(index, count):
        return means[index] + torch.randn(count, 16, generator=generator)

    centroids = torch.stack([probe.compute_centroid(sample_features(*domain)) for domain in enumerate((5000, 50))])
    common, rare = (probe.compute_accuracy(sample_features(index, 2000), centroids, index) for index in range(2))
    assert min(common, rare) > 0.85 and abs(common - rare) < 0.05


def test_domain_shift_is_signed_and_finite():
    source, target, neither = torch.eye(3).double()
    shifts = [probe.compute_domain_shift(x[None], source, target) for x in (source, neither, target)]
    assert shifts == [-1, 0, 1] and probe.compute_domain_shift(source[None], source, source) == 0


def test_weak_translations_outrank_copies():
    copied_reference, tinted_source, blurred_early_output, crude_translation, ideal = (
        probe.compute_translation_score(shift, leakage)
        for shift, leakage in [(1, 1), (-0.41, 0.3), (-0.12, 0.91), (0.2, 0.7), (1, 0)]
    )
    assert 0 == copied_reference < tinted_source < blurred_early_output < crude_translation < ideal == 1


def test_score_is_the_default_metric_except_in_stored_runs():
    assert resolve_settings(data="photos").metric == "translation_score"
    assert resolve_settings(out=Path(__file__).parent / "stored" / "0.1.0" / "bottleneck").metric == "kid"
