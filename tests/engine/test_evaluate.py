"""Tests of the evaluation protocols. Pooled colors replace Inception and DINOv2, which other tests cover."""

import itertools
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tomlkit
import torch
from PIL import Image
from torchvision import transforms

from allaprima.engine.data import DomainData, ExemplarData, read_tensor
from allaprima.engine.errors import UsageError
from allaprima.engine.evaluate import main
from allaprima.engine.inference import load
from allaprima.engine.metrics import evaluator, similarity, swd
from allaprima.engine.metrics.distances import compute_fid
from allaprima.engine.metrics.evaluation import compute_training_metric, evaluate
from allaprima.engine.metrics.leakage import compute_leakage
from allaprima.engine.pretrained.metric_networks import load_lpips
from allaprima.engine.pretrained.vgg import load_vgg
from allaprima.engine.pretrained.weights import MissingWeightsError
from allaprima.engine.recipes.cfft.evaluator import ExemplarEvaluator
from allaprima.engine.storage.grids import to_uint8
from allaprima.engine.storage.model import load_model
from allaprima.engine.storage.results import load_results
from tests.engine.evaluation import CPU_FP32, mock_feature_networks, write_domain_dataset
from tests.engine.runs import (
    DOMAINS,
    EDGES,
    MASK,
    create_mask,
    create_photo,
    save_image,
    write_cfft_run,
    write_stargan_run,
)


@pytest.fixture(autouse=True)
def inception(monkeypatch):
    return mock_feature_networks(monkeypatch)


def read_center_crops(directory, size=32):
    return torch.cat([read_tensor(file, size) for file in sorted(directory.iterdir())])


def test_domain_protocol_matches_direct_computation(tmp_path, inception, capsys):
    run, data = write_stargan_run(tmp_path / "run"), write_domain_dataset(tmp_path / "data")
    command = f"{run} --data {data} --outputs 2 --lpips vgg --device cpu --precision fp32".split()
    main(command)
    captured, results = capsys.readouterr(), load_results(run)
    assert len(results) == (8 * 2 + 4) * (6 + 1) + 2 and "biased upward below 2,048" in captured.err
    assert captured.out.splitlines() == list(map(str, results))
    assert "4 generated, 3 real; network: 2×2 colors; resizing: central square to 32 px" in captured.out
    assert "lpips_diversity" in (run / "report.html").read_text()

    # With two outputs per source, each source gets both validation references.
    model, references = load(run, **CPU_FP32), read_center_crops(data / "val" / "dog")
    outputs = to_uint8(
        torch.stack([model.translate(read_center_crops(data / "val" / "cat"), r, domain="dog") for r in references])
    )
    value = {(result.metric, result.scope): result.value for result in results}
    load_real = transforms.Compose([Image.open, transforms.Resize([32, 32]), transforms.PILToTensor()])
    real_images = torch.stack([load_real(file) for file in sorted((data / "train" / "dog").iterdir())])
    assert any(torch.equal(batch, real_images) for batch in inception.batches)
    real = inception(real_images)
    expected = compute_fid(real, inception(outputs.flatten(0, 1)))
    assert value["fid", "reference, cat → dog"] == pytest.approx(expected, rel=1e-3)
    diversity = float(load_lpips("vgg").compute_distance(*outputs).mean())
    assert value["lpips_diversity", "reference, cat → dog"] == pytest.approx(diversity, rel=1e-2)
    sources = read_center_crops(data / "val" / "cat")
    expected_scores = compute_leakage(to_uint8(sources), to_uint8(references), outputs.transpose(0, 1))
    for name, expected in expected_scores._asdict().items():
        assert value[name, "reference, cat → dog"] == pytest.approx(expected, rel=1e-3)
    codes = model.styles(domain="dog", count=4, seed=0).unflatten(0, (2, 2)).unbind(1)
    order = random.Random(0).sample(range(2), 2)  # the evaluator's order of the sources
    sampled = to_uint8(torch.cat(list(model.render([sources[order]], codes))))
    assert value["fid", "sampled, cat → dog"] == pytest.approx(compute_fid(real, inception(sampled)), rel=1e-3)
    pairs = [value["fid", f"sampled, {a} → {b}"] for a, b in itertools.permutations(DOMAINS, 2)]
    assert value["fid", "sampled"] == pytest.approx(sum(pairs) / 6)

    inception.image_count = 0
    main([*command, "--metrics", "FID"])
    assert inception.image_count == 6 * 2 * 4  # the real images are cached
    assert load_results(run) == results


def test_unavailable_metric_raises_if_requested_and_is_skipped_otherwise(tmp_path, monkeypatch):
    def raise_missing_weights(_):
        raise MissingWeightsError("Failed to load AlexNet")

    monkeypatch.setattr(evaluator, "load_lpips", raise_missing_weights)
    model, messages = load(write_stargan_run(tmp_path / "run")), []
    data = write_domain_dataset(tmp_path / "data", [("", 2)], DOMAINS[:2])
    results = evaluate(model, data, outputs=2, log=messages.append)
    assert {result.metric for result in results} == {"fid", "kid", "kid_dinov2", "domain_accuracy"}.union(
        {"realism", "precision", "recall"},
        {"real_accuracy", "leakage", "source_share", "structure", "domain_shift", "translation_score"},
    )
    assert "no train and val directories" in messages[0] and "skipping lpips: Failed to load AlexNet" in messages[1]

    (data / "dog" / "1.png").unlink()
    for metric, message in [
        ("lpips", "Failed to load AlexNet"),
        ("fid", "too few images for fid.*training images of dog"),
        ("leakage", "too few images for leakage.*of dog"),
        ("swd", "unknown metric 'swd' for bottleneck"),
    ]:
        with pytest.raises(UsageError, match=message):
            evaluate(model, data, [metric])
    (data / "dog").rename(data / "cow")
    with pytest.raises(UsageError, match="unknown domain 'cow'"):
        evaluate(model, data)


def test_exemplar_protocol_with_masks_and_pairs(tmp_path, monkeypatch):
    features = similarity.extract_vgg_features
    monkeypatch.setattr(similarity, "extract_vgg_features", lambda vgg, images: features(vgg, images, size=32))
    for index, name in enumerate("abc"):
        save_image(create_photo(index, 80, 64), tmp_path / "photos" / f"{name}.png")
        save_image(
            create_mask(index, 80, 64, classes=(0, 7)), tmp_path / "masks" / f"{name}.png"
        )  # fewer classes than the run
    (tmp_path / "pairs.txt").write_text("a.png,c.png\n")
    model = load(write_cfft_run(tmp_path / "run", MASK), batch=2, **CPU_FP32)
    paths = {"masks": tmp_path / "masks", "pairs": tmp_path / "pairs.txt"}
    results = {
        result.metric: result for result in evaluate(model, tmp_path / "photos", lpips="vgg", vgg="vgg16", **paths)
    }

    assert list(results)[:6] == ["fid", "kid", "kid_dinov2", "realism", "precision", "recall"]
    assert list(results)[6:11] == ["swd", "semantic", "style", "lpips_paired", "leakage"]
    assert [name for name, result in results.items() if not result.lower_is_better] == [
        "realism",
        "precision",
        "recall",
        "semantic",
        "style",
        "structure",
        "domain_shift",
        "translation_score",
    ]
    assert (results["swd"].sample_counts, results["style"].network) == ("3 generated, 3 real", "vgg16")
    assert 0 < results["semantic"].value < 1 and 0 < results["style"].value < 1
    expected = 0
    for source, exemplar in (("a.png", "c.png"), ("c.png", "a.png")):
        inputs = model.read([tmp_path / "masks" / source], square=True)
        output = next(model.render(inputs, [model.styles(tmp_path / "photos" / exemplar)]))
        target = read_tensor(tmp_path / "photos" / source, 64)
        expected += load_lpips("vgg").compute_distance(to_uint8(output), to_uint8(target)) / 2
    assert results["lpips_paired"].value == pytest.approx(float(expected), rel=1e-2)
    style_scores, semantic_scores, vgg = [], [], load_vgg("vgg16")
    dataset = ExemplarData.scan(tmp_path / "photos", 64, **paths)
    for source, exemplar in ExemplarEvaluator(model, dataset, evaluator.EvaluationOptions()).exemplars.items():
        assert source != exemplar
        inputs = model.read([tmp_path / "masks" / source.name], square=True)
        images = (
            next(model.render(inputs, [model.styles(exemplar)])),
            read_tensor(source, 64),
            read_tensor(exemplar, 64),
        )
        output, target, style = (similarity.extract_vgg_features(vgg, to_uint8(image)) for image in images)
        semantic_scores.append(similarity.compute_semantic_score(output, target, inputs[0]))
        style_scores.append(similarity.compute_style_score(output, style))
    assert results["semantic"].value == pytest.approx(float(torch.cat(semantic_scores).mean()), rel=1e-3)
    assert results["style"].value == pytest.approx(float(torch.cat(style_scores).mean()), rel=1e-3)
    assert results["lpips_paired"].styles == "paired photo"
    with pytest.raises(UsageError, match="trained with --masks"):
        evaluate(model, tmp_path / "photos")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "metric"), [("stargan", "kid"), ("stargan", "leakage"), ("cfft", "swd")])
def test_training_metric_is_deterministic_and_has_no_side_effects(tmp_path, kind, metric, device):
    directory = write_domain_dataset(tmp_path / "data")
    model = load_model(
        write_stargan_run(tmp_path / "run") if kind == "stargan" else write_cfft_run(tmp_path / "run", EDGES)
    )
    data = (DomainData if kind == "stargan" else ExemplarData).scan(directory, model.settings.size)
    weights = {name: value.clone() for name, value in model.network.to(device).state_dict().items()}
    rng_state = torch.get_rng_state()

    value, lower_is_better = compute_training_metric(model, data, metric, limit=2)

    assert lower_is_better and value == pytest.approx(
        compute_training_metric(model, data, metric, limit=2)[0], rel=1e-3
    )
    assert torch.equal(rng_state, torch.get_rng_state())
    torch.testing.assert_close(model.network.state_dict(), weights, rtol=0, atol=0)


def test_within_translates_each_domain_to_itself(tmp_path):
    model = load(write_stargan_run(tmp_path / "run"), **CPU_FP32)
    data = write_domain_dataset(tmp_path / "data", (("train", 2), ("val", 5)))
    with mock.patch.object(evaluator, "compute_leakage", wraps=compute_leakage) as spy:
        results = [result for result in evaluate(model, data, ["leakage"], within=True) if result.source_domain]
    sources, references, _ = spy.call_args.args
    assert len(torch.cat([sources, references]).unique(dim=0)) == 5  # no image is both a source and a reference
    assert {(result.source_domain, result.target_domain) for result in results} == {(name, name) for name in DOMAINS}
    assert {result.generated for result in results} == {3 * 2}


def run_leakage(run, *flags):
    main([*map(str, (run, *flags)), "--metrics", "leakage", "--device", "cpu"])


def test_results_of_other_data_protocols_precisions_and_models_are_kept(tmp_path):
    run = write_stargan_run(tmp_path / "run")
    shutil.copy(run / "model.safetensors", run / "best.safetensors")
    first, second = (write_domain_dataset(tmp_path / name / "val", [("", 4)], DOMAINS[:2]) for name in "ab")
    save_image(create_photo(99), second / "cat" / "0.png")
    for model, data, *flags in [
        (run, first, "--precision", "fp32"),
        (run, first, "--precision", "fp32"),  # an identical result is stored once
        (run, second, "--precision", "fp32"),
        (run, first, "--precision", "fp32", "--within", "--limit", 4),
        (run / "best.safetensors", first, "--precision", "bf16"),
    ]:
        run_leakage(model, "--data", data, *flags)
    means = [result for result in load_results(run) if result.metric == "leakage" and not result.source_domain]
    assert [(result.data, result.protocol, result.precision, result.model) for result in means] == [
        (str(first), "across domains, 10 outputs per source", "float32", "model.safetensors"),
        (str(second), "across domains, 10 outputs per source", "float32", "model.safetensors"),
        (str(first), "within domains, 10 outputs per source, limit 4", "float32", "model.safetensors"),
        (str(first), "across domains, 10 outputs per source", "bfloat16", "best.safetensors"),
    ]
    assert means[0].data_fingerprint == means[2].data_fingerprint != means[1].data_fingerprint


@pytest.mark.parametrize("content", [b"", b'{"accuracy": 1}', b"[1]", b'{"format": 1, "figures": [3]}', b"\xff"])
def test_unparsable_evaluation_file_is_rejected_and_unchanged(tmp_path, content):
    run = write_stargan_run(tmp_path / "run")
    (run / "evaluation.json").write_bytes(content)
    with pytest.raises(UsageError, match=r"evaluation\.json is corrupt or was not written by allaprima"):
        run_leakage(run, "--data", write_domain_dataset(tmp_path / "data"))
    assert (run / "evaluation.json").read_bytes() == content


def test_unrelated_files_next_to_model_are_unchanged(tmp_path, capsys):
    run, names = write_stargan_run(tmp_path / "project"), ("report.html", "settings.toml", "log.jsonl")
    for name in names:
        (run / name).write_text("<title>Notes · allaprima</title>")
    run_leakage(run / "model.safetensors", "--data", write_domain_dataset(tmp_path / "data"))
    assert {(run / name).read_text() for name in names} == {"<title>Notes · allaprima</title>"}
    assert "report.html was not written by allaprima" in capsys.readouterr().err and load_results(run)
    with pytest.raises(UsageError, match="--data is required"):
        run_leakage(run)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_released_evaluation_file_is_extended_without_loss(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored" / "0.1.0", tmp_path / "stored"))
    path = Path("cfft/evaluation.json")
    expected = json.loads(path.read_text()) | {"comment": "added by the user"}
    expected["figures"][0]["comment"] = "added by the user"
    path.write_text(json.dumps(expected), encoding=encoding)
    run_leakage("cfft")
    actual = json.loads(path.read_text())
    assert actual | {"figures": actual["figures"][:-3]} == expected
    assert actual["figures"][-1]["data"] == str(Path("data").resolve())


def test_defaults_come_from_run_settings(tmp_path):
    for index, name in enumerate("abc"):
        save_image(create_photo(index, 64, 64), tmp_path / "photos" / f"{name}.png")
        save_image(create_mask(index, 64, 64), tmp_path / "masks" / f"{name}.png")
        save_image(create_photo(index + 3, 64, 64), tmp_path / "other" / f"{name}.png")
    (tmp_path / "pairs").write_text("a.png,c.png\n")
    run = write_cfft_run(tmp_path / "run", MASK)
    paths = {"data": "photos", "masks": "masks", "pairs": "pairs", "vgg": "absent.pth"}
    settings = {"model": "cfft"} | {key: str(tmp_path / name) for key, name in paths.items()}
    (run / "settings.toml").write_text(tomlkit.dumps(settings))
    (run / "run.json").write_text(json.dumps({"format": 1, "settings": {"model": "cfft"}}))
    run_leakage(run)
    run_leakage(run, "--data", tmp_path / "photos")
    assert [(result.data, result.protocol) for result in load_results(run)] == 3 * [
        (settings["data"], "exemplars from the pairs file")
    ]
    with pytest.raises(UsageError, match=r"absent\.pth"):
        main([str(run), "--metrics", "style"])
    with pytest.raises(UsageError, match="trained with --masks"):  # equal file names do not select the run's masks
        run_leakage(run, "--data", tmp_path / "other")


def test_only_evaluate_suggests_its_flags_for_missing_weights(tmp_path, monkeypatch):
    def fail_download(*_):
        raise OSError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    monkeypatch.setattr(evaluator, "load_lpips", load_lpips.__wrapped__)
    run, data = write_stargan_run(tmp_path / "run"), write_domain_dataset(tmp_path / "data")
    with pytest.raises(UsageError, match=r"AlexNet.*, or pass --lpips vgg$"):
        evaluate(load(run), data, ["lpips"])
    with pytest.raises(UsageError, match=r"AlexNet.*checkpoints$"):
        compute_training_metric(load_model(run), DomainData.scan(data, 32), "lpips")


def test_swd_and_mirrored_lpips_match_direct_computation(tmp_path):
    for index in range(2):
        save_image(create_photo(index, 64, 64), tmp_path / "photos" / f"{index}.png")
    model = load(write_cfft_run(tmp_path / "run", EDGES), **CPU_FP32)
    swd_result, lpips_result = evaluate(model, tmp_path / "photos", ["swd", "lpips"], lpips="vgg")

    photos = read_center_crops(tmp_path / "photos", 64)[random.Random(0).sample(range(2), 2)]
    generator = torch.Generator().manual_seed(0)
    patches = [swd.sample_patches(to_uint8(x), generator) for x in (photos, model.translate(photos, photos.flip(0)))]
    assert swd_result.value == pytest.approx(swd.compute_swd(*patches), rel=1e-3)
    distances = load_lpips("vgg").compute_distance(to_uint8(model.translate(photos, photos.flip(3))), to_uint8(photos))
    assert lpips_result.styles == "mirrored photo"
    assert lpips_result.value == pytest.approx(float(distances.mean()), rel=1e-4)
