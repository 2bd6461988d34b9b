"""KID excludes pairs of outputs that share a source or a reference, and is never compared with a former estimate."""

import csv
import itertools
import shutil
from statistics import fmean

import pytest
import torch

from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load
from allaprima.engine.metrics import distances
from allaprima.engine.metrics.distances import compute_kid
from allaprima.engine.metrics.evaluation import evaluate, write_manifest
from allaprima.engine.storage.files import load_tensors, save_tensors
from allaprima.engine.training import logger
from tests.engine.evaluation import CPU_FP32, mock_feature_networks, write_domain_dataset
from tests.engine.runs import (
    DOMAINS,
    EDGES,
    create_photo,
    save_image,
    write_cfft_run,
    write_munit_run,
    write_stargan_run,
)
from tests.engine.training import read_log, run_training
from tests.seeded import create_normal


@pytest.fixture(autouse=True)
def inception(monkeypatch):
    return mock_feature_networks(monkeypatch)


def compute_kernel(x, y):
    return (float(x.double() @ y.double()) / len(x) + 1) ** 3


def test_kid_matches_its_definition():
    real, generated = create_normal("real", (5, 6)), create_normal("generated", (4, 3, 6)) + 0.5
    reference_ids = torch.arange(12).view(4, 3) % 5
    sources = [list(zip(*row, strict=True)) for row in zip(generated, reference_ids, strict=True)]
    expected = (
        fmean(itertools.starmap(compute_kernel, itertools.combinations(real, 2)))
        + fmean(
            fmean(compute_kernel(x, y) for (x, i), (y, j) in itertools.product(*pair) if i != j)
            for pair in itertools.combinations(sources, 2)
        )
        - 2 * fmean(itertools.starmap(compute_kernel, itertools.product(real, generated.flatten(0, 1))))
    )
    assert compute_kid(real, generated, reference_ids) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("copied_input", ["source", "reference"])
def test_kid_is_zero_on_average_for_outputs_from_the_real_distribution(copied_input):
    generator, reference_ids, values = torch.Generator().manual_seed(0), torch.arange(40).view(8, 5) % 8, []
    for _ in range(200):
        real, inputs = torch.randn(2, 8, 64, generator=generator)
        outputs = inputs[reference_ids] if copied_input == "reference" else inputs[:, None].expand(-1, 5, -1)
        values.append(compute_kid(real, outputs, reference_ids))
    assert abs(fmean(values)) < 0.03  # counting all pairs gives 0.7


def test_subsets_estimate_the_same_value_and_a_single_reference_is_allowed(monkeypatch):
    real, generated = create_normal("real", (90, 24)), create_normal("generated", (60, 1, 24)) + 0.7
    expected = compute_kid(real, generated[:, 0])
    monkeypatch.setattr(distances, "KID_SUBSET_SIZE", 80)
    reference_ids = torch.zeros(60, 4, dtype=torch.int64)
    assert compute_kid(real, generated.expand(-1, 4, -1), reference_ids) == pytest.approx(expected, rel=0.03)


def score_copies(model, data, directory, column, **options):
    """Return the mean results of a system that returns the input in the manifest's `column`."""
    write_manifest(model, data, directory / "manifest.csv", ["kid", "kid_dinov2"], **options)
    for row in csv.DictReader((directory / "manifest.csv").read_text().splitlines()):
        (directory / row["output"]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(row[column], directory / row["output"])
    results = evaluate(model, data, ["kid", "kid_dinov2"], generated=directory, **options)
    return [result for result in results if not result.source_domain]


@pytest.mark.parametrize("write_run", [write_stargan_run, write_munit_run])
@pytest.mark.parametrize(("column", "styles"), [("source", None), ("reference", "reference")])
def test_kid_of_deterministic_system_does_not_depend_on_output_count(tmp_path, write_run, column, styles):
    model = load(write_run(tmp_path / "run"), **CPU_FP32)
    data = write_domain_dataset(tmp_path / "data", [("train", 3), ("val", 4)], DOMAINS[:2])
    single, repeated = (
        score_copies(model, data, tmp_path / str(count), column, outputs=count, styles=styles) for count in (1, 4)
    )
    assert [result.value for result in repeated] == pytest.approx([result.value for result in single], rel=1e-6)
    assert all(result.protocol.endswith("per source, independent pairs only") for result in repeated)


def test_cfft_excludes_outputs_that_share_an_exemplar(tmp_path, inception):
    for index, name in enumerate("abc"):
        save_image(create_photo(index, 64, 64), tmp_path / "photos" / f"{name}.png")
    (tmp_path / "pairs.txt").write_text("a.png,b.png,c.png\n")  # the exemplars are b, a and a
    model = load(write_cfft_run(tmp_path / "run", EDGES), **CPU_FP32)
    actual = score_copies(model, tmp_path / "photos", tmp_path / "outputs", "reference", pairs=tmp_path / "pairs.txt")
    a, b, _ = real = inception(inception.batches[-1])
    expected = (
        fmean(itertools.starmap(compute_kernel, itertools.combinations(real, 2)))
        + compute_kernel(a, b)
        - 2 * fmean(itertools.starmap(compute_kernel, itertools.product(real, [b, a, a])))
    )
    assert actual[0].value == pytest.approx(expected, rel=1e-6)


def test_outputs_of_one_source_are_too_few(tmp_path):
    data = write_domain_dataset(tmp_path / "data", [("train", 2), ("val", 1)])
    with pytest.raises(UsageError, match="too few images for kid: expected at least 2 validation images of cat, got 1"):
        evaluate(load(write_stargan_run(tmp_path / "run")), data, ["kid"])


@pytest.mark.parametrize(("offset", "best_step"), [(1, 1), (-1, 2)])
def test_best_model_of_former_estimator_is_scored_again(tmp_path, monkeypatch, offset, best_step):
    data, run = write_domain_dataset(tmp_path / "data", names=DOMAINS[:2]), tmp_path / "run"
    run_training(data, run, steps=1, evaluate_every=1, metric="kid")
    tensors, header = load_tensors(run / "best.safetensors")
    score = header.pop("score")
    del header["estimator"]
    save_tensors(run / "best.safetensors", tensors, header | {"score": score + 2 * offset})
    monkeypatch.setattr(logger.TrainingLogger, "_compute_metric", lambda *_: (score + offset, True))
    run_training(data, run, steps=3)
    best = load_tensors(run / "best.safetensors")[1]
    assert (best["step"], best["score"]) == (best_step, pytest.approx(min(score, score + offset)))
    assert ["former estimator" in str(row.get("warnings")) for row in read_log(run)] == [False, True, False]
