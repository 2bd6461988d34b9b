"""Which files `translate` replaces, and which it reads as sources."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image, PngImagePlugin

from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load, outputs
from allaprima.engine.inference.animation import write_animation
from allaprima.engine.storage import provenance
from tests.engine.runs import create_photo, save_image, write_stargan_run
from tests.engine.training import read_files
from tests.engine.translation import EXACT, translate

OUTPUT_FLAGS = ["", "--format jpeg", "--format webp", "--format gif", "--grid", "--animate --interpolate 1"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_stargan_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["private/a.jpg", "other/a.jpg"]):
        save_image(create_photo(number), Path(name))


@pytest.mark.parametrize("flags", OUTPUT_FLAGS)
def test_only_unedited_output_of_same_source_is_replaced(run, tmp_path, flags):
    def translate_directory(directory, seed=0):
        translate(run, f"--source {directory} --domain dog --out out --seed {seed} {flags}")
        return next(Path("out").iterdir()).read_bytes()

    first = translate_directory("private")
    assert b"private" not in first and tmp_path.name.encode() not in first
    (target,) = Path("out").iterdir()
    Image.open(target).verify()
    with pytest.raises(UsageError, match=f"{target}: the output of another source"):
        translate_directory("other")
    assert target.read_bytes() == first

    save_image(create_photo(2), Path("private/a.jpg"))
    modified = translate_directory("private")
    moved = translate_directory(Path("private").rename("moved"), seed=1)
    assert len({first, modified, moved}) == 3

    target.write_bytes(moved + b"\0")
    with pytest.raises(UsageError, match=f"{target}: edited"):
        translate_directory("moved")
    assert target.read_bytes() == moved + b"\0"


@pytest.mark.parametrize("is_legacy", [False, True])
def test_png_that_keeps_or_predates_the_tag_is_not_replaced(run, is_legacy):
    translate(run, "--source private --domain dog --out private")
    image, metadata = Image.open("private/a.png"), PngImagePlugin.PngInfo()
    metadata.add_text("Software", "allaprima" if is_legacy else image.text["Software"])
    image.rotate(90).save("private/a.png", pnginfo=metadata)
    expected_files = read_files(Path("private"))
    with pytest.raises(UsageError, match="earlier version" if is_legacy else "edited"):
        translate(run, "--source private --domain dog --out private")
    assert read_files(Path("private")) == expected_files


def test_file_that_appears_during_translation_is_kept(run, monkeypatch):
    check_output_paths = outputs.check_output_paths

    def check_and_create(targets, inputs):
        check_output_paths(targets, inputs)
        for target in targets:
            save_image(create_photo(3), target)

    monkeypatch.setattr(outputs, "check_output_paths", check_and_create)
    with pytest.raises(UsageError, match=r"a\.png: not an output of translate; it was not replaced"):
        translate(run, "--source private --domain dog --out out")
    assert os.listdir("out") == ["a.png"] and Image.open("out/a.png").tobytes() == create_photo(3).tobytes()


def test_tag_is_found_across_read_boundaries(run, monkeypatch):
    monkeypatch.setattr(provenance, "_CHUNK_BYTES", 7)
    translate(run, "--source private --domain dog --out out --format webp")
    assert outputs.create_provenance("private/a.jpg").find_conflict(Path("out/a.webp")) is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--source private --out private", "private/a.png"),
        ("--source private --out private/out", "private/out/a.png"),
        ("--source private --out private --grid", "private/grid.png"),
        ("--source private --out private --reference private", "private/a.png"),
        ("--source private other --out . --keep-directories", "private/a.png"),
    ],
)
def test_repeated_command_does_not_translate_its_outputs(run, capsys, flags, expected):
    for _ in range(2):
        translate(run, f"{flags} --domain dog")
    assert {str(path) for path in Path("private").rglob("*.*")} == {"private/a.jpg", expected}
    assert f"earlier outputs in private (1):\n  {expected}\n" in capsys.readouterr().err


def test_outputs_beside_their_sources_are_skipped_for_any_output_directory(run):
    for out in ("private/first", "private/second"):
        translate(run, f"--source private --domain dog --out {out}")
    assert os.listdir("private/second") == ["a.png"]


def test_outputs_of_another_command_are_valid_sources(run):
    translate(run, "--source private --domain dog --out out/first")
    for _ in range(2):
        translate(run, "--source out/first --domain cat --out out")
    assert Path("out/a.png").exists()
    with pytest.raises(UsageError, match="only earlier outputs"):
        translate(run, "--source out/first --domain cat --out out/first --format jpeg")


def test_photos_in_output_directory_are_translated(run):
    shutil.move("other", "private/out")
    translate(run, "--source private --domain dog --out private/out")
    assert sorted(os.listdir("private/out")) == ["a-jpg.png", "a.jpg", "out-a-jpg.png"]


@pytest.mark.parametrize("create_source", [create_photo, lambda number: torch.full((3, 32, 32), number / 2)])
def test_source_in_memory_is_identified_by_its_pixels(run, create_source):
    model = load(run, **EXACT)
    styles = model.styles(domain="dog", count=2)
    for _ in range(2):
        write_animation(model, create_source(0), styles, "a.webp", between=0)
    with pytest.raises(UsageError, match="another source"):
        write_animation(model, create_source(1), styles, "a.webp", between=0)
