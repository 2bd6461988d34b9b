"""`evaluate` without a run: matching an output directory to its sources, its scores and the CSV file."""

import csv
import shutil
import unicodedata

import pytest
import torch
from PIL import Image

from allaprima.engine import translate
from allaprima.engine.data import read_tensor
from allaprima.engine.errors import UsageError
from allaprima.engine.evaluate import main
from allaprima.engine.metrics.distances import compute_kid
from allaprima.engine.metrics.evaluation import evaluate_directory
from allaprima.engine.metrics.matching import match_outputs
from allaprima.engine.storage.grids import to_uint8
from allaprima.engine.storage.results import load_results
from tests.engine.evaluation import mock_feature_networks, write_domain_dataset
from tests.engine.runs import DOMAINS, create_photo, save_image, write_stargan_run

SOURCE_COUNT = 12
FLAGS = ["--sources", "sources", "--generated", "outputs"]


@pytest.fixture(autouse=True)
def inception(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return mock_feature_networks(monkeypatch)


@pytest.fixture
def photos(tmp_path):
    """Write sources, their mirror images as outputs, and real images. Return the sources."""
    photos = [create_photo(index, 96, 48) for index in range(SOURCE_COUNT)]
    for index, photo in enumerate(photos):
        save_image(photo, tmp_path / "sources" / f"{index}.png")
        save_image(photo.transpose(Image.Transpose.FLIP_TOP_BOTTOM), tmp_path / "outputs" / f"{index}_fake.png")
        save_image(create_photo(100 + index), tmp_path / "real" / f"{index}.png")
    return photos


def match_files(root, sources, outputs, pattern=None):
    for directory, names in (("sources", sources), ("outputs", outputs)):
        for name in names:
            (root / directory / name).parent.mkdir(parents=True, exist_ok=True)
            (root / directory / name).touch()
    matches, unmatched = match_outputs(root / "sources", root / "outputs", pattern)
    return [
        [output.path.relative_to(root / "outputs").as_posix() for output in row] for row in matches.values()
    ], unmatched


@pytest.mark.parametrize(
    ("sources", "outputs"),
    [
        (["1.jpg", "10.jpg"], ["1.png", "10.PNG"]),
        (["1.jpg", "1_2.jpg"], ["1_fake_B.png", "1_2_fake_B.png"]),
        (["a.b.jpg", "c.jpg"], ["a.b__dog.webp", "c.jpg.png"]),
        (["a/1.jpg", "b/1.jpg"], ["run-1/a/1 out.png", "run-1/b/1-out.png"]),
        (["a/1.jpg", "b/2.jpg"], ["1.png", "2.png"]),
        (["é.jpg"], [unicodedata.normalize("NFD", "é_x.png")]),
    ],
)
def test_outputs_match_by_stem(tmp_path, sources, outputs):
    assert match_files(tmp_path, sources, [*outputs, "123.png"]) == ([[name] for name in outputs], ["123.png"])


@pytest.mark.parametrize(
    ("names", "pattern"),
    [(["1_fake_B.png", "1_real_A.png", "1_rec_A.png"], "*_fake_B.png"), (["fake_B/1.png", "real_A/1.png"], "fake_B/*")],
)
def test_inputs_that_another_system_wrote_are_not_scored(tmp_path, names, pattern):
    with pytest.raises(UsageError, match=f"(?s)1.jpg has {len(names)} outputs.*--pattern.*{names[-1]}"):
        match_files(tmp_path, ["1.jpg"], names)
    assert match_files(tmp_path, [], [], pattern) == ([names[:1]], [])
    assert match_files(tmp_path, [], [], "*") == ([names], [])


@pytest.mark.parametrize(
    ("sources", "outputs", "message"),
    [
        (["1.jpg", "2.jpg"], ["1.png", "22.png"], "(?s)1 of the 2 sources have no output.*2.jpg"),
        (["a/1.jpg", "b/1.jpg"], ["1.png"], "both a/1.jpg and b/1.jpg have its stem"),
        (["1.jpg", "2.jpg", "3.jpg"], ["1.png", "2.png", "3.png", "3_b.png"], "(?s)do not have 1 outputs.*3.jpg: 2"),
    ],
)
def test_incomplete_or_ambiguous_outputs_are_refused(tmp_path, sources, outputs, message):
    with pytest.raises(UsageError, match=message):
        match_files(tmp_path, sources, outputs, "*")


def test_command_prints_and_writes_the_scores(tmp_path, photos, inception, capsys):
    main([*FLAGS, "--real", "real", "--size", "32", "--csv", "tables/scores.csv"])
    with open("tables/scores.csv") as file:
        rows = {row["metric"]: row for row in csv.DictReader(file)}
    assert list(rows) == ["fid", "kid", "kid_dinov2", "realism", "precision", "recall", "structure"]
    assert capsys.readouterr().out.count("95% interval") == len(rows)
    real, generated = (
        inception(to_uint8(torch.cat([read_tensor(file, 32) for file in (tmp_path / name).iterdir()])))
        for name in ("real", "outputs")
    )
    low, value, high = (float(rows["kid"][key]) for key in ("low", "value", "high"))
    assert low < value < high and value == pytest.approx(compute_kid(real, generated))
    assert rows["kid"]["model"] == str(tmp_path / "outputs") and rows["kid"]["generated"] == str(SOURCE_COUNT)
    with pytest.raises(UsageError, match=r"scores\.csv exists"):
        main([*FLAGS, "--csv", "tables/scores.csv"])


@pytest.mark.parametrize("box", [None, (24, 0, 72, 48)], ids=["stretched", "cropped"])
def test_structure_needs_no_real_images_and_follows_the_resizing(tmp_path, photos, box):
    messages = []
    (mirrored,) = evaluate_directory("outputs", "sources", log=messages.append)
    assert mirrored.value < 0.5 and "skipping kid: kid needs --real" in messages[1]
    for index, photo in enumerate(photos):
        save_image(photo.resize((64, 64), box=box).point(lambda x: 255 - x // 2), tmp_path / "tinted" / f"{index}.jpg")
    (tinted,) = evaluate_directory("tinted", "sources", metrics=["structure"])
    assert tinted.value > 0.9 and ("stretched" in tinted.resizing) == (box is None)


def test_repeated_outputs_do_not_change_kid(tmp_path, photos):
    (expected,) = evaluate_directory("outputs", "sources", "real", ["kid"])
    for file in list((tmp_path / "outputs").iterdir()):
        shutil.copy(file, file.with_stem(f"{file.stem}2"))
    (actual,) = evaluate_directory("outputs", "sources", "real", ["kid"], pattern="*")
    assert actual.generated == 2 * SOURCE_COUNT
    assert (actual.value, actual.low, actual.high) == pytest.approx((expected.value, expected.low, expected.high))


def test_outputs_of_translate_are_matched(tmp_path, photos):
    run, references = write_stargan_run(tmp_path / "run"), ["real/0.png", "real/1.png"]
    translate.main([str(run), "--source", "sources", "--reference", *references, "--domain", "dog", "--out", "dogs"])
    (result,) = evaluate_directory("dogs", "sources", "real", ["kid"], pattern="*", size=32, log=pytest.fail)
    assert result.generated == 2 * SOURCE_COUNT


def test_results_of_a_run_have_intervals_in_every_file(tmp_path):
    run = write_stargan_run(tmp_path / "run")
    data = write_domain_dataset(tmp_path / "data", [("", 10)], DOMAINS[:2])
    shutil.copy(run / "model.safetensors", run / "=1+1.safetensors")
    flags = f"--data {data} --metrics kid realism translation_score --outputs 1 --styles reference --csv scores.csv"
    main([str(run / "=1+1.safetensors"), *flags.split()])
    results = load_results(run)
    assert all(result.low <= result.high for result in results) and results[-1].metric == "translation_score"
    assert results[-1].interval in (run / "report.html").read_text()
    with open("scores.csv") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["high"]) for row in rows] == [result.high for result in results]
    assert {row["model"] for row in rows} == {"'=1+1.safetensors"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([*FLAGS, "--within"], "--within applies only with RUN"),
        ([*FLAGS, "--no-cuda-graphs"], "--no-cuda-graphs applies only with RUN"),
        (["run", *FLAGS], "--sources applies only without RUN"),
        ([*FLAGS, "--metrics", "leakage"], "unknown metric 'leakage' without a run"),
        ([*FLAGS, "--metrics", "kid"], "kid needs --real"),
        ([*FLAGS, "--size", "8"], "size must be from 32 to 2048"),
        (["run", "--csv", "a.csv", "--write-manifest", "b.csv"], "--csv has no effect"),
    ],
)
def test_flags_without_effect_are_refused(photos, flags, message):
    with pytest.raises(UsageError, match=message):
        main(flags)
