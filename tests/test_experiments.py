import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image

from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load
from allaprima.engine.metrics import evaluator, similarity
from allaprima.engine.pretrained.weights import MissingWeightsError
from allaprima.engine.settings.flags import parse_settings
from allaprima.engine.settings.stored import read_run_record
from allaprima.engine.storage.results import load_results
from bench.portrait import load_portrait
from experiments import curves, features, fusion, tables, trials
from experiments.published import TABLES
from tests.engine.evaluation import PooledColors, write_domain_dataset
from tests.engine.runs import MASK, PICTURE, create_mask, create_photo, save_image, write_cfft_run, write_stargan_run
from tests.engine.training import write_domains

RELEASED_DEMO_RUN = Path(__file__).parent / "engine" / "stored" / "0.1.0" / "cfft-masks"
TINY_FLAGS = (
    "--size 64 --width 1/16 --batch 1 --steps 1 --device cpu --precision fp32 --limit 2 --outputs 2 --lpips vgg"
)
TINY_CFFT_FLAGS = "--vgg vgg16 --hiformer 4x1"


@pytest.fixture
def resolve_fusion_settings(tmp_path, monkeypatch):
    def resolve(*flags):
        settings = []
        write_domain_dataset(tmp_path / "photos")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["fusion", "--data", "photos", *flags])
        with mock.patch.object(trials, "run_trials", lambda _, shared, *__: settings.append(parse_settings(shared))):
            fusion.main()
        return settings[0]

    return resolve


def test_fusion_experiment_keeps_settings_of_released_demo_preset(resolve_fusion_settings):
    settings = resolve_fusion_settings("--width", "1/16", "--batch", "2", "--hiformer", "4x1")
    expected = type(settings).model_validate(read_run_record(RELEASED_DEMO_RUN)["settings"])
    assert settings.dump_fixed() == expected.dump_fixed()


def test_preset_replaces_pinned_settings(resolve_fusion_settings):
    settings = resolve_fusion_settings("--preset", "ade20k")
    assert (settings.size, settings.width, settings.requires) == (256, 1, "masks")


@pytest.fixture
def run_table(tmp_path, monkeypatch, capsys):
    """Returns the printed rows by (method, source). Pooled colors replace Inception."""
    monkeypatch.chdir(tmp_path)
    for module in (evaluator, tables):
        monkeypatch.setattr(module, "load_inception", lambda _: PooledColors())
    extract_features = similarity.extract_vgg_features
    monkeypatch.setattr(similarity, "extract_vgg_features", lambda vgg, images: extract_features(vgg, images, size=32))

    def run(command):
        name, *flags = command.split()
        tables.main([name, *TINY_FLAGS.split(), *flags])
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]
        rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
        return {(method, source): cells for method, source, *cells in rows}

    return run


def read_means(run, digits):
    results = (result for result in load_results(Path("runs/experiments/papers", run)) if not result.source_domain)
    return {(result.metric, result.styles): f"{result.value:.{digits}f}" for result in results}


def test_domain_table_prints_stored_results_and_resumes(run_table):
    write_domain_dataset(Path("birds"), names=("gull", "wren"))
    command = "bottleneck-2 --data birds --size 32"
    rows, means = run_table(command), read_means("cub47/stargan2-seed0", 3)
    assert rows["StarGAN v2", "published"] == ["0.231", "76.391", "0.182", "80.196"]
    assert rows["StarGAN v2", "measured"] == [
        means[metric, styles] for styles in ("reference", "sampled") for metric in ("lpips_diversity", "fid")
    ]
    with mock.patch.object(tables, "evaluate", side_effect=AssertionError):
        assert run_table(command) == rows
    assert run_table(f"{command} --steps 2") != rows
    assert load("runs/experiments/papers/cub47/bottleneck-seed0").step == 2


def test_munit_row_averages_one_run_for_each_pair_of_domains(run_table, monkeypatch):
    def measure_runs(runs, evaluators, _):
        values = [len("".join(getattr(run, "domains", ()))) + 10 * run.seed for run in runs]
        return [tables.Measurement(dict.fromkeys(TABLES["bottleneck-1"].columns, value), []) for value in values]

    monkeypatch.setattr(trials, "train_and_evaluate", measure_runs)
    write_domain_dataset(Path("afhq"), names=("a", "bb", "cccccc"))
    rows = run_table("bottleneck-1 --data afhq --seeds 2")
    assert rows["MUNIT", "measured"] == 4 * ["11.000 ± 5.000"]  # the pairs have 3, 7 and 8 letters
    assert rows["Bottleneck", "measured"] == 4 * ["5.000 ± 5.000"]


def test_exemplar_tables_share_runs_and_skip_absent_data_sets(run_table):
    for index in range(6):
        save_image(create_photo(index), Path(f"photos/{index}.png"))
        save_image(create_mask(index), Path(f"masks/{index}.png"))
    flags = f"--data ade20k=photos --masks ade20k=masks {TINY_CFFT_FLAGS}"
    quality, style = run_table(f"cfft-1 {flags}"), run_table(f"cfft-3 {flags}")
    means = read_means("ade20k/cfft-seed0", 1)
    assert quality["CFFT-GAN", "measured"] == [*7 * "–", means["fid", "exemplar"], means["swd", "exemplar"]]
    assert style["CFFT-GAN", "measured"] == [*3 * "–", read_means("ade20k/cfft-seed0", 3)["style", "exemplar"]]
    assert style["UNITE", "published"][0] == "0.966" and ("UNITE", "measured") not in style
    for flags, message in [
        ("--data photos", "expected NAME=PATH"),
        ("--data ade20k=photos --masks metfaces=masks", "--data is missing for metfaces"),
        ("--data ade20k=photos --data ade20k=masks", "given twice"),
    ]:
        with pytest.raises(UsageError, match=message):
            run_table(f"cfft-2 {flags}")


def test_fusion_table_has_five_variants_and_checks_weights_before_training(run_table, monkeypatch):
    write_domain_dataset(Path("photos"))
    monkeypatch.setattr(trials, "train_and_evaluate", train := mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        run_table("cfft-4 --data photos")
    variants = [(settings.fusion, settings.features) for settings in train.call_args.args[0]]
    assert variants == [("correlation", 64), ("adain", 64), ("no-hiformer", 64), ("cfft", 32), ("cfft", 64)]
    monkeypatch.setattr(tables, "load_inception", mock.Mock(side_effect=MissingWeightsError("no Inception")))
    with pytest.raises(UsageError, match="no Inception"):
        run_table("cfft-4 --data photos")


def test_validation_split_follows_changes_of_the_data(tmp_path):
    data = write_domain_dataset(tmp_path / "photos", [("train", 6)], ["cat"])
    trials.ensure_validation_split(data, tmp_path / "out", 2)
    (data / "train" / "cat" / "0.png").unlink()
    root = trials.ensure_validation_split(data, tmp_path / "out", 2)
    names = [file.relative_to(root).as_posix() for file in sorted(root.rglob("*.png"))]
    assert names == [*(f"train/cat/{index}.png" for index in range(2, 6)), "val/cat/1.png"]
    write_domain_dataset(data, [("test", 1)], ["cat"])
    assert trials.ensure_validation_split(data, tmp_path / "out", 2) == data


@pytest.mark.parametrize("fusion_name", ["cfft", "adain", "correlation"])
def test_figure_shows_inputs_and_output_of_each_fusion_module(tmp_path, fusion_name):
    run = write_cfft_run(tmp_path / "run", MASK, PICTURE, fusion=fusion_name)
    mask = save_image(create_mask(0), tmp_path / "mask.png")
    pose, *exemplars = (save_image(create_photo(index), tmp_path / f"{index}.png") for index in range(3))
    model = load(run, device="cpu", precision="fp32", batch=2)
    first, second = (features.trace_translation(model, [mask, pose], exemplar) for exemplar in exemplars)
    assert [title for title in first if torch.equal(first[title], second[title])] == [
        f"{name} {stage}" for stage in (1, 2) for name in ("Content", "Content feature")
    ]
    with torch.no_grad():
        fused = model.network.fusions[1](first["Content feature 2"][None], first["Fused feature 1"][None])
    torch.testing.assert_close(fused[0], first["Fused feature 2"], rtol=1e-3, atol=1e-3)

    arguments = [run, "--source", mask, "--condition", pose, "--reference", *exemplars, "--out", tmp_path / "f.png"]
    features.main(list(map(str, arguments)))
    assert Image.open(tmp_path / "f.png").size == (9 * 132 - 4, 24 + 2 * 132 - 4)
    with pytest.raises(UsageError, match="does not exist"):
        features.main(list(map(str, arguments)))


def test_projection_maps_principal_components_to_color_channels():
    y, x = torch.meshgrid(2 * [torch.linspace(-1, 1, 8)], indexing="ij")
    image = features.project_to_rgb(torch.stack([0 * x, y, 5 * x, 0 * x + 9])[None])[0]
    torch.testing.assert_close(image, torch.stack([x, y, 0 * x]) / (features.CLIP_STD * x.std()), rtol=0, atol=1e-4)


def test_figure_rejects_a_model_without_fusion(tmp_path):
    run, photo = write_stargan_run(tmp_path / "run"), save_image(create_photo(0), tmp_path / "photo.png")
    with pytest.raises(UsageError, match="no fusion module"):
        features.main(list(map(str, [run, "--source", photo, "--reference", photo, "--out", tmp_path / "f.png"])))


def test_table_extracts_content_from_photos(run_table):
    for index in range(6):
        portrait = load_portrait().crop((80 + 16 * index, 0, 336 + 16 * index, 256))
        save_image(portrait, Path(f"faces/{index}.png"))
    rows = run_table(f"cfft-2 --data celeba-hq=faces {TINY_CFFT_FLAGS}")
    assert rows["CFFT-GAN", "measured"][1] == read_means("celeba-hq/cfft-seed0", 3)["semantic", "exemplar"]
    assert load("runs/experiments/papers/celeba-hq/cfft-seed0").specs[0].extractor == "face-edges"


def test_curves_resume_training_between_evaluations(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(evaluator, "load_inception", lambda _: PooledColors())
    for split in ("train", "val"):
        write_domains(tmp_path / "data" / split)
    flags = f"--data={tmp_path / 'data'} --out={tmp_path / 'out'} --seconds 2 1 --variants fast --size=32 --width=1/16"
    monkeypatch.setattr(sys, "argv", ["curves", *flags.split(), "--compile=off"])
    curves.main()
    rows = [line.split("|")[3:5] for line in capsys.readouterr().out.splitlines() if line.startswith("| fast")]
    assert [int(seconds) for seconds, _ in rows] == [1, 2] and 0 < int(rows[0][1]) < int(rows[1][1])
    with pytest.raises(UsageError, match="cannot resume"):
        curves.main()
