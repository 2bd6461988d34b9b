import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin

from allaprima.engine.data import ContentSpec, read_content, read_tensor
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load
from allaprima.engine.storage.grids import to_pil_image
from allaprima.engine.storage.model import load_model
from allaprima.engine.translate import main
from tests.engine.runs import (
    EDGES,
    MASK,
    PICTURE,
    create_mask,
    create_photo,
    save_image,
    write_cfft_run,
    write_stargan_run,
)
from tests.engine.translation import EXACT, translate
from tests.seeded import create_image


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_stargan_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def cascade(tmp_path_factory):
    return write_cfft_run(tmp_path_factory.mktemp("run"), MASK, PICTURE)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def are_images_equal(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max() <= 1


def names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_tensor_translation_matches_network(run):
    sources, references = (
        create_image("source", (3, 3, 32, 32)).float(),
        create_image("reference", (3, 3, 32, 32)).float(),
    )
    network = load_model(run).network
    expected = network(sources, network.style_encoder(references, torch.tensor([1, 1, 1]))).clamp(-1, 1)
    model = load(run, batch=2, **EXACT)
    torch.testing.assert_close(model.translate(sources, references, domain="dog"), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.translate(sources[2], references[2], domain="dog"), expected[2], atol=1e-4, rtol=0)


def test_paths_pil_images_and_uint8_tensors_match(run, tmp_path):
    model, photo = load(run, **EXACT), create_photo(0, 40, 32)
    expected = model.translate(save_image(photo, tmp_path / "a.png"), domain="cat")
    pixels = torch.from_numpy(np.array(photo)).permute(2, 0, 1)
    from_pil, other, from_bytes = model.translate([photo.convert("RGBA"), create_photo(1), pixels], domain="cat")
    assert (
        are_images_equal(from_pil, expected)
        and are_images_equal(to_pil_image(from_bytes), expected)
        and other.size == (32, 32)
    )
    assert not are_images_equal(model.translate(photo, domain="cat", seed=1), expected)
    assert not are_images_equal(model.translate(photo, domain="dog"), expected)


def test_non_square_input_is_reflection_padded(run):
    model, source = load(run, **EXACT), create_image("source", (1, 3, 32, 47)).float()
    padded = torch.nn.functional.pad(source, (0, 1, 0, 0), "reflect")
    torch.testing.assert_close(model.translate(source, domain="cat"), model.translate(padded, domain="cat")[..., :47])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("compiles", ["off", pytest.param("on", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["stargan", "cfft"])
def test_default_precision_is_close_to_float32(kind, compiles, device, tmp_path):
    run = write_stargan_run(tmp_path / "run") if kind == "stargan" else write_cfft_run(tmp_path / "run", PICTURE)
    sources = [save_image(create_photo(number), tmp_path / "in" / f"{number}.png") for number in range(3)]
    reference = save_image(create_photo(5), tmp_path / "cat" / "r.png")
    main(f"{run} --source in --reference cat --out out --batch 2 --device {device} --compile {compiles}".split())
    for source, expected in zip(sources, load(run, **EXACT).translate(sources, reference), strict=True):
        actual, expected = np.asarray(Image.open(f"out/{source.name}"), float), np.asarray(expected, float)
        assert np.abs(actual - expected).mean() < 0.1 * expected.std()


def test_directory_outputs_keep_aspect_ratios_and_unique_stems(run, tmp_path):
    sizes = {"a.jpg": (90, 40), "x/b.png": (40, 61), "y/b.png": (48, 48), "y/B.bmp": (50, 50), "x-b-png.png": (64, 32)}
    for number, (name, size) in enumerate(sizes.items()):
        save_image(create_photo(number, *size), tmp_path / "in" / name)
    exif = Image.Exif()
    exif[274] = 6
    create_photo(7, 60, 40).save("in/turned.png", exif=exif)
    (tmp_path / "in" / "._a.jpg").write_bytes(b"clutter")

    for _ in range(2):  # results inside the source directory are not translated again
        translate(run, "--source in --domain cat --out in/out --batch 4")

    actual = {path.name: Image.open(path).size for path in (tmp_path / "in" / "out").iterdir()}
    assert actual == {
        "a.png": (72, 32),
        "turned.png": (32, 48),
        "x-b-png.png": (64, 32),
        "x-b-png-2.png": (32, 49),
        "y-B-bmp.png": (32, 32),
        "y-b-png.png": (32, 32),
    }
    model = load(run, **EXACT)
    assert are_images_equal(Image.open("in/out/y-b-png.png"), model.translate("in/y/b.png", domain="cat"))
    upright = ImageOps.exif_transpose(Image.open("in/turned.png"))
    assert are_images_equal(Image.open("in/out/turned.png"), model.translate(upright, domain="cat"))


def test_domain_is_inferred_per_reference_and_source_is_encoded_once(run, tmp_path, monkeypatch):
    for number, name in enumerate(("a.png", "styles/cat/r.png", "styles/dog/s.png")):
        save_image(create_photo(number), tmp_path / name)
    encoder, calls = type(load_model(run).network.encoder), []
    forward = encoder.forward
    monkeypatch.setattr(encoder, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    translate(run, "--source a.png --reference styles --out out")
    assert names(tmp_path / "out") == ["a__r.png", "a__s.png"] and len(calls) == 1
    assert are_images_equal(
        Image.open("out/a__s.png"), load(run, **EXACT).translate(create_photo(0), create_photo(2), domain="dog")
    )


@pytest.mark.parametrize("directory", ["dog/val", "val/dog", "test_dog", "dog_test", "cat/val/dog/x", "dog/val2017/x"])
def test_reference_in_split_directory_determines_domain(run, tmp_path, directory):
    model, reference = load(run, **EXACT), save_image(create_photo(1), tmp_path / directory / "0.png")
    assert torch.equal(model.styles(reference), model.styles(reference, domain="dog"))


def test_distant_ancestor_does_not_determine_domain(run, tmp_path):
    with pytest.raises(UsageError, match="--domain"):
        load(run, **EXACT).styles(save_image(create_photo(1), tmp_path / "dog/downloads/0.png"))


@pytest.mark.parametrize(
    ("values", "message"),
    [([0.0, 255.0], "0 to 255"), ([0, 255], "int64.*0 to 255"), ([-2.1, 0.0], "-2.1 to 0"), ([0, np.nan], "nan")],
)
def test_tensor_out_of_range_raises_usage_error(run, values, message):
    model, tensor = load(run, **EXACT), torch.tensor(values).repeat(1, 3, 32, 16)
    for source, reference in ((tensor, create_photo(0)), (create_photo(0), tensor)):
        with pytest.raises(UsageError, match=message):
            model.translate(source, reference, domain="dog")


def test_mask_tensor_in_byte_range_raises_usage_error(cascade):
    one_hot = (read_content(ContentSpec(**MASK), create_mask(0), 64) * 255).byte()
    with pytest.raises(UsageError, match=r"0 to 255; expected \[0, 1\]"):
        load(cascade, **EXACT).translate(one_hot, create_photo(0), conditions=[create_photo(1)])


def test_long_file_names_give_distinct_outputs(run, tmp_path):
    for index, stem in enumerate(["a" * 240, "猫" * 41 + "1" + "猫" * 41, "猫" * 41 + "2" + "猫" * 41]):
        save_image(create_photo(index), tmp_path / "cat" / f"{stem}.png")
    translate(run, "--source cat --domain dog --out single")
    assert len(names(tmp_path / "single")) == 3 and "a" * 240 + ".png" in names(tmp_path / "single")
    for _ in range(2):  # the second call replaces the outputs of the first
        translate(run, "--source cat --reference cat --out all")
    assert len({path.read_bytes() for path in (tmp_path / "all").iterdir()}) == len(names(tmp_path / "all")) == 9


def test_large_png_metadata_is_accepted(run, tmp_path):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    create_photo(0).save("a.png", pnginfo=metadata)
    translate(run, "--source a.png --domain dog --out out")
    assert are_images_equal(Image.open("out/a.png"), load(run, **EXACT).translate(create_photo(0), domain="dog"))


def test_grid_cells_match_single_translations(run, tmp_path):
    sources = [save_image(create_photo(number), tmp_path / "in" / f"{number}.png") for number in range(3)]
    references = [save_image(create_photo(number), tmp_path / "cat" / f"{number}.png") for number in (4, 5)]
    translate(run, "--source in --reference cat --out out --grid --batch 2")
    translate(run, "--source in --reference cat --out out --interpolate 1")
    translate(run, "--source in/0.png --domain dog --count 2 --out out")
    assert names(tmp_path / "out") == ["0__1.png", "0__2.png", "grid.png", "interpolation.png"]

    def cell(name, row, column):
        return Image.open(f"out/{name}.png").crop((32 * column, 32 * row, 32 * column + 32, 32 * row + 32))

    model = load(run, **EXACT)
    assert (Image.open("out/grid.png").size, Image.open("out/interpolation.png").size) == ((96, 128), (128, 128))
    assert are_images_equal(cell("grid", 3, 2), model.translate(sources[2], references[1]))
    assert are_images_equal(cell("grid", 0, 1), to_pil_image(read_tensor(references[0], 32)[0]))
    assert are_images_equal(cell("interpolation", 1, 3), cell("grid", 1, 2))
    (halfway,) = model.render(model.read(sources[:1]), [model.styles(references).mean(0, keepdim=True)])
    assert are_images_equal(cell("interpolation", 1, 2), to_pil_image(halfway[0]))
    assert are_images_equal(Image.open("out/0__1.png"), model.translate(sources[0], domain="dog"))


def test_only_previous_outputs_are_overwritten(run, tmp_path):
    own = save_image(create_photo(0), tmp_path / "a.png")
    save_image(create_photo(1), tmp_path / "a.jpg")
    (tmp_path / "link").symlink_to(tmp_path)
    before = own.read_bytes()
    with pytest.raises(UsageError, match=r"(?s)overwrite inputs.*a\.png"):
        translate(run, "--source a.png --domain cat --out link")
    with pytest.raises(UsageError, match=r"(?s)a\.png: not an output of translate"):
        translate(run, "--source a.jpg --domain cat --out .")
    assert own.read_bytes() == before
    translate(run, "--source a.jpg --domain cat --out out")
    with pytest.raises(UsageError, match="overwrite inputs"):
        translate(run, "--source a.jpg --reference out/a.png --domain cat --out out")


def test_unreadable_sources_are_reported_and_others_translated(run, tmp_path):
    uninterrupted = save_image(create_photo(0), tmp_path / "in" / "good.png").read_bytes()
    (tmp_path / "in" / "cut.png").write_bytes(uninterrupted[:200])
    save_image(create_photo(1, 400, 4), tmp_path / "in" / "strip.png")
    with pytest.raises(UsageError, match=r"(?s)cut\.png.*strip\.png is 400×4"):
        translate(run, "--source in --domain cat --out out")
    assert names(tmp_path / "out") == ["good.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--source a.png --domain cow", "unknown domain 'cow'; this model has cat, dog"),
        ("--source a.png --reference a.png", "pass the target with --domain"),
        ("--source b.png --domain cat", "b.png does not exist"),
        ("--source a.png --domain cat --conditions a.png", "takes 0 conditions"),
        ("--source a.png --domain cat --interpolate 3 --count 1", "two or more"),
        ("--source a.png --domain cat --grid --count 100000", "exceeds the limit"),
    ],
)
def test_invalid_arguments_raise_usage_error_without_writes(run, tmp_path, arguments, message):
    save_image(create_photo(0), tmp_path / "a.png")
    with pytest.raises(UsageError, match=message):
        translate(run, f"{arguments} --out out")
    assert not (tmp_path / "out").exists()


def test_invalid_or_corrupt_run_raises_usage_error(run, tmp_path):
    with pytest.raises(UsageError, match="is not a run"):
        load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(UsageError, match="is damaged"):
        load(tmp_path)


def test_cascade_matches_masks_and_conditions_by_stem(cascade, tmp_path):
    for number, (name, width) in enumerate({"a": 64, "b": 100}.items()):
        save_image(create_mask(number, width, 64), tmp_path / "masks" / f"{name}.png")
        save_image(create_photo(number, 2 * width, 128), tmp_path / "poses" / f"{name}.jpg")
    save_image(create_photo(3), tmp_path / "r.png")
    translate(cascade, "--source masks --conditions poses --reference r.png --out out")
    translate(cascade, "--source masks --conditions poses --reference r.png --out out --grid")

    contents = [
        read_content(ContentSpec(**MASK), "masks/a.png", 64),
        read_content(ContentSpec(**PICTURE), "poses/a.jpg", 64),
    ]
    expected = to_pil_image(load_model(cascade).network(contents, read_tensor("r.png", 64))[0])
    assert are_images_equal(Image.open("out/a.png"), expected) and np.asarray(expected).std() > 5
    assert are_images_equal(Image.open("out/grid.png").crop((64, 64, 128, 128)), expected)
    assert Image.open("out/b.png").size == (100, 64)
    model = load(cascade, **EXACT)
    assert are_images_equal(
        model.translate(create_mask(0, 64, 64), create_photo(3), conditions=["poses/a.jpg"]), expected
    )
    assert are_images_equal(
        to_pil_image(model.translate(contents[0], create_photo(3), conditions=contents[1:])[0]), expected
    )


def test_edges_are_extracted_as_in_training(tmp_path):
    run, source = write_cfft_run(tmp_path / "run", EDGES), save_image(create_photo(0, 64, 64), tmp_path / "a.png")
    expected = load_model(run).network([read_content(ContentSpec(**EDGES), source, 64)], read_tensor(source, 64))
    model = load(run, **EXACT)
    assert are_images_equal(model.translate(source, source), to_pil_image(expected[0]))
    torch.testing.assert_close(model.translate(read_tensor(source, 64), source), expected, atol=1e-4, rtol=0)


def test_invalid_cascade_inputs_raise_usage_error(cascade, tmp_path):
    model, odd = load(cascade, **EXACT), save_image(create_mask(0, classes=(0, 9)), tmp_path / "odd.png")
    for arguments, options, message in [
        ((odd, create_photo(0)), {"conditions": [create_photo(1)]}, r"odd\.png: class 9"),
        ((create_mask(0), create_photo(0)), {}, "takes 1 conditions"),
        (
            (create_mask(0), create_photo(0)),
            {"conditions": [create_photo(1, 96, 48)]},
            r"resizes to \(64, 128\); expected \(64, 64\)",
        ),
        ((create_mask(0),), {"conditions": [create_photo(1)]}, "--reference"),
        ((create_mask(0), create_photo(0)), {"conditions": [create_photo(1)], "domain": "cat"}, "no domains"),
        ((torch.zeros(1, 5, 64, 64), create_photo(0)), {"conditions": [create_photo(1)]}, r"\(\[N,\] 3, H, W\)"),
    ]:
        with pytest.raises(UsageError, match=message):
            model.translate(*arguments, **options)


def test_commands_avoid_unneeded_imports(run, tmp_path, pytestconfig):
    save_image(create_photo(0), tmp_path / "a.png")
    script = f"""
import sys
from allaprima.engine import convert, evaluate, export, translate
assert "torch" not in sys.modules
translate.main([{str(run)!r}, "--source", "a.png", "--domain", "cat", "--out", "out", "--device", "cpu"])
print(sorted({{"torch._dynamo", "torchvision", "sympy", "scipy", "tensorboard"}} & set(sys.modules)))
"""
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, env=environment)
    assert result.stdout.splitlines() == ["wrote out/a.png", "[]"]
