"""Images per second of each extractor, from a 512 px JPEG portrait to an encoded PNG image, without prefetching."""

import pytest

from allaprima.engine.extractors import EXTRACTOR_CLASSES
from allaprima.engine.extractors.base import load_extractor
from allaprima.engine.extractors.files import GPU_BATCH_SIZE
from allaprima.engine.storage.grids import encode_png
from bench.extractor_weights import install_hed_weights, install_keypoint_weights
from bench.harness import DEVICE, ON_GPU
from bench.portrait import load_portrait

SIZE, BATCH_SIZE = 512, GPU_BATCH_SIZE if ON_GPU else 1
SEEDED_WEIGHTS = {"sketches": install_hed_weights, "poses": install_keypoint_weights}


@pytest.mark.parametrize("name", EXTRACTOR_CLASSES)
def test_extractor(run_benchmark, tmp_path, monkeypatch, name):
    if name in SEEDED_WEIGHTS:
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        SEEDED_WEIGHTS[name](monkeypatch)
    else:
        pytest.importorskip("dlib")
    portrait = load_portrait().resize((SIZE, SIZE), box=(96, 0, 352, 256))
    portrait.save(path := tmp_path / "portrait.jpg", quality=90)
    extractor = load_extractor(name, SIZE, DEVICE)

    def extract_batch():
        images = extractor.extract([extractor.read_photo(path) for _ in range(BATCH_SIZE)])
        return [encode_png(image) for image in images]

    run_benchmark(
        f"extract-{name}-{SIZE}", "engine", lambda: {"engine": extract_batch}, images=BATCH_SIZE, tolerance=None
    )
