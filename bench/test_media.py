"""Full-size photos, videos, animations and model files, with a 64 px model, so that file handling dominates."""

import itertools
import re
import subprocess
import sys
from fractions import Fraction

import pillow_heif
import pytest

from allaprima.engine import export, translate
from allaprima.engine.data import read_tensor
from allaprima.engine.data.demo import load_demo_photos
from allaprima.engine.inference import load
from allaprima.engine.settings.stored import MODEL_FILE
from allaprima.engine.storage.files import save_tensors
from allaprima.engine.storage.grids import to_uint8
from allaprima.engine.storage.model import save_model
from allaprima.engine.storage.video import create_video
from bench.steps import DOMAINS
from bench.test_translation import build_bottleneck

PHOTO_FLAGS = {
    "jpeg-to-jpeg": ("a.jpg", "--format=jpeg"),
    "heic-to-jpeg": ("b.heic", "--format=jpeg"),
    "jpeg-to-webp": ("a.jpg", "--format=webp"),
}
# Linux reports a process's own peak in VmHWM, whereas `ru_maxrss` includes that of the parent at the time of the fork.
PEAK_MEMORY_SCRIPT = """
import sys
from allaprima.engine.translate import main
main(sys.argv[1:])
print(open("/proc/self/status").read())
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    save_model(directory / MODEL_FILE, build_bottleneck(64, 1 / 16)[0])
    return directory


def get_arguments(run, source, *flags):
    out = source.parent / "out"
    return [str(run), f"--source={source}", f"--domain={DOMAINS[0]}", f"--out={out}", "--compile=off", *flags]


def create_call(*arguments):
    return lambda: translate.main(get_arguments(*arguments))


def write_clip(path, frame_count, height=360):
    """Write a pan across a photo at 16:9 and 30 fps."""
    width = height * 16 // 9
    pixels = to_uint8(read_tensor(load_demo_photos()["chelsea"], (height, width))[0])
    with create_video(path, (height, width), Fraction(30), Fraction(1, 30)) as writer:
        for index in range(frame_count):
            writer.write_frame(pixels.roll(2 * index, 2), index)
    return path


@pytest.mark.parametrize("contender", PHOTO_FLAGS)
@pytest.mark.parametrize("width", [640, 4000])
def test_photo_at_source_size(run_benchmark, run, tmp_path, width, contender):
    def build_calls():
        photo = load_demo_photos()["chelsea"].resize((width, width * 3 // 4))
        photo.save(tmp_path / "a.jpg", quality=92)
        pillow_heif.from_pillow(photo).save(tmp_path / "b.heic", enc_params={"preset": "ultrafast"})
        return {
            name: create_call(run, tmp_path / file, "--output-size=source", flag)
            for name, (file, flag) in PHOTO_FLAGS.items()
        }

    run_benchmark(f"translate-photo-{width}", contender, build_calls, tolerance=None, images=1)


@pytest.mark.parametrize("contender", ["model", "source"])
@pytest.mark.parametrize("frame_count", [10, 100])
def test_video(run_benchmark, run, tmp_path, frame_count, contender):
    def build_calls():
        clip = write_clip(tmp_path / "a.mp4", frame_count)
        return {size: create_call(run, clip, f"--output-size={size}") for size in ("model", "source")}

    run_benchmark(f"translate-video-{frame_count}", contender, build_calls, tolerance=None, images=frame_count)


@pytest.mark.parametrize("contender", ["webp", "mp4"])
@pytest.mark.parametrize("frame_count", [10, 100])
def test_animation(run_benchmark, run, tmp_path, frame_count, contender):
    def build_calls():
        load_demo_photos()["chelsea"].save(photo := tmp_path / "a.jpg")
        flags = ["--animate", f"--interpolate={frame_count // 2 - 1}"]
        return {name: create_call(run, photo, *flags, f"--format={name}") for name in ("webp", "mp4")}

    run_benchmark(f"translate-animation-{frame_count}", contender, build_calls, tolerance=None, images=frame_count)


@pytest.mark.parametrize("contender", ["load-model", "load-checkpoint", "export-hub"])
@pytest.mark.parametrize(("size", "width"), [(64, 1 / 8), (512, 1)])
def test_model_files(run_benchmark, tmp_path, size, width, contender):
    def build_calls():
        model, checkpoint = build_bottleneck(size, width)[0], tmp_path / "checkpoint.safetensors"
        save_model(tmp_path / MODEL_FILE, model)
        header = {"kind": "checkpoint", "step": 0, "settings": model.settings.dump_fixed()}
        prefixes = ("average", "weights.model", "adam.first", "adam.second")  # without the discriminator's
        tensors = {f"{x}.{key}": value.clone() for x in prefixes for key, value in model.network.state_dict().items()}
        save_tensors(checkpoint, tensors, header | {"inputs": model.dataset_info.to_json()})
        directories = (tmp_path / f"hub{index}" for index in itertools.count())
        return {
            "load-model": lambda: load(tmp_path),
            "load-checkpoint": lambda: load(checkpoint),
            "export-hub": lambda: export.main([str(tmp_path), "--format=hub", f"--out={next(directories)}"]),
        }

    run_benchmark(f"model-files-{size}", contender, build_calls, tolerance=None)


@pytest.mark.slow
def test_video_memory_is_flat(run, tmp_path):
    peak_mebibytes = {}
    for frame_count in (150, 1500):
        arguments = get_arguments(run, write_clip(tmp_path / "a.mp4", frame_count, 180), "--output-size=source")
        output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *arguments], text=True)
        peak_mebibytes[frame_count] = int(re.search(r"VmHWM:\s*(\d+)", output)[1]) // 1024
    print(f"peak resident MiB by frame count: {peak_mebibytes}")
    assert peak_mebibytes[1500] < 1.1 * peak_mebibytes[150]
