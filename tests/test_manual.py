"""The manual's `sh` and `python` blocks, run in order at a tiny size, and its links."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from allaprima import kernels
from allaprima.engine.registry import list_model_specs
from bench.baselines import munit, stargan
from bench.portrait import load_portrait
from tests.engine.hub import mock_hub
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
from tests.engine.videos import write_video

ROOT = Path(__file__).parents[1]
PAGES = sorted(str(path.relative_to(ROOT)) for pattern in ("*.md", "docs/**/*.md") for path in ROOT.glob(pattern))
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read_code_blocks(page):
    return [
        match.groups() for match in BLOCK.finditer((ROOT / page).read_text()) if match[1] in ("sh", "python", "toml")
    ]


def read_prose(path):
    return BLOCK.sub("", path.read_text())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Every directory and file that the manual's examples name."""
    root = tmp_path_factory.mktemp("manual")
    photos = [
        "animals/cat",
        "animals/dog",
        "pets/dog",
        "pets/rabbit",
        "photos",
        "poses",
        "edges",
    ]
    for number in range(6):
        for offset, directory in enumerate(photos):
            save_image(create_photo(10 * offset + number), root / directory / f"{number}.png")
        for directory in ("masks", "labels"):
            save_image(create_mask(number), root / directory / f"{number}.png")
        save_image(create_photo(number, 96), root / "edges2shoes" / f"{number}.png")
    for number in range(3):
        portrait = load_portrait().crop((80 + 16 * number, 0, 336 + 16 * number, 256))
        save_image(portrait, root / "faces" / f"{number}.png")
    for number in range(24):  # the experiments hold out a third, and need a grid of two by two
        save_image(create_photo(number), root / "afhq" / ("cat", "dog")[number % 2] / f"{number}.png")

    birds = {"1": "017.Cardinal/a", "2": "105.Whip_poor_Will/b"}
    for name in birds.values():
        save_image(create_photo(0), root / "CUB_200_2011" / "images" / f"{name}.jpg")
        save_image(Image.new("L", (48, 48), 255), root / "segmentations" / f"{name}.png")
    for file, line in (("images", "{}.jpg"), ("train_test_split", "1"), ("bounding_boxes", "4 4 30 30")):
        lines = (f"{key} {line.format(name)}\n" for key, name in birds.items())
        (root / "CUB_200_2011" / f"{file}.txt").write_text("".join(lines))

    networks = stargan.build_networks(32, 3, 1 / 16)
    torch.save({name: network.state_dict() for name, network in networks.items()}, root / "100000_nets_ema.ckpt")
    torch.save(munit.get_checkpoint(munit.build_networks(1 / 16), "gen"), root / "gen_00100000.pt")
    return root


@pytest.fixture
def translation_inputs(tmp_path):
    """A video and a checkpoint in the working directory, and a hub that serves the directory that the page exports."""
    write_video(Path("clip.mov"), [create_photo(number) for number in range(3)], audio_codec="aac")
    run = shutil.copytree(ROOT / "tests/engine/stored/0.1.0/bottleneck", Path("runs/pets"))
    (run / "checkpoints/0000002.safetensors").rename(run / "checkpoints/0020000.safetensors")
    with mock_hub({"alice/animals/resolve/main": Path("animals-hub")}, tmp_path / "cache"):
        yield


def get_scale_flags(module, arguments):
    """Return flags to append to a command, which override its own and make it fast."""
    is_cfft = "cfft" in arguments or "cfft-1" in arguments or module == "experiments.fusion"
    steps = 2 if "--learning-rate" in arguments else 1  # a finished run rejects another learning rate
    scale = ["--width=1/16", "--batch=2", f"--steps={steps}", "--compile=off"]
    scale += ["--size=64", "--vgg=vgg16", "--hiformer=4x1"] if is_cfft else ["--size=32"]
    scale += ["--size=64"] * ("munit" in arguments)
    if module == "experiments.tables":
        return [*scale, "--size=64", "--limit=2", "--outputs=2", "--inception=torchvision", "--lpips=vgg"]
    if module.startswith("experiments.") and module != "experiments.features":
        return [*scale, "--seeds=1", "--jobs=1"]
    evaluation_scale = ["--limit=2"] if "--sources" in arguments else ["--limit=2", "--outputs=2"]
    return {"engine.train": scale, "engine.evaluate": evaluation_scale}.get(module, [])


def run_command_line(line, monkeypatch):
    words = shlex.split(line, comments=True)
    python, flag, module, *arguments = ["python", "-m", *words] if words[0] == "allaprima" else words
    assert (python, flag) == ("python", "-m")
    command = f"engine.{arguments[0]}" if module == "allaprima" else module
    monkeypatch.setattr(sys, "argv", [module, *arguments, *get_scale_flags(command, arguments)])
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as error:
        assert not error.code, line


def mark_if_slow(page):
    """The experiments score thousands of images, whatever their scale."""
    return pytest.param(page, marks=pytest.mark.slow) if page == "docs/experiments.md" else page


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("page", [mark_if_slow(page) for page in PAGES if read_code_blocks(page)])
def test_examples_run(page, files, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.syspath_prepend(ROOT)
    if page in ("docs/translation.md", "docs/evaluation.md", "docs/experiments.md"):
        write_stargan_run(Path("runs/animals"))
        write_cfft_run(Path("runs/edges"), EDGES)
        write_cfft_run(Path("runs/cascade"), MASK, PICTURE)
    if page == "docs/translation.md":
        request.getfixturevalue("translation_inputs")
    torch.manual_seed(0)
    names = {}
    for language, text in read_code_blocks(page):
        if language == "python":
            exec(text, names)
        elif language == "toml":
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
        else:
            for line in text.splitlines():
                run_command_line(line, monkeypatch)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(ROOT / page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/generate_api.py"))["render_page"]()
    assert page == (ROOT / "docs/api.md").read_text("utf-8"), "run `make docs`"
    for module in (kernels, kernels.nn):
        assert all(f"### `{name}`" in page for name in module.__all__ if callable(getattr(module, name)))


def test_every_setting_is_in_the_manual():
    manual = "".join((ROOT / page).read_text() for page in PAGES)
    flags = {
        "--" + name.replace("_", "-")
        for spec in list_model_specs().values()
        for name in spec.settings_class.model_fields
    }
    assert not flags - set(re.findall(r"--[\w-]+", manual))
