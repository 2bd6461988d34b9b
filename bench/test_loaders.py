"""Images per second from 512 px JPEGs to augmented batches on the device, with nothing else running."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2

from allaprima.engine.data import DomainData, batches
from allaprima.engine.data.decode import is_dali_available
from allaprima.engine.data.demo import load_demo_photos
from allaprima.engine.runtime.workers import get_worker_count
from bench.harness import DEVICE

SIZE, BATCH_SIZE = 512, 8
# Batches per call. A contender prefetches at most a quarter of them while the next contender is timed.
STEP_COUNT = max(12, 3 * get_worker_count())
LOADERS = ["pillow", "dali"] if is_dali_available() else ["pillow"]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Write photos with added noise, which makes them about as slow to decode as real photos of this size."""
    root, random, photos = tmp_path_factory.mktemp("jpegs"), np.random.default_rng(0), load_demo_photos()
    for name in ("chelsea", "coffee", "rocket"):
        (root / name).mkdir()
        pixels = np.asarray(photos[name].resize((SIZE, SIZE)))
        for index in range(8):
            noisy = (pixels + random.normal(0, 4, (SIZE, SIZE, 1))).clip(0, 255).astype(np.uint8)
            Image.fromarray(noisy).save(root / name / f"{index}.jpg", quality=90)
    return root


def iterate_torchvision_batches(data_directory):
    """Yield batches as StarGAN v2's loader does, with as many worker processes as the engine has workers."""
    transform = v2.Compose(
        [
            v2.RandomApply([v2.RandomResizedCrop(SIZE, (0.8, 1), (0.9, 1.1))]),
            v2.Resize((SIZE, SIZE)),
            v2.RandomHorizontalFlip(),
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5] * 3, [0.5] * 3),
        ]
    )
    files = datasets.ImageFolder(data_directory, transform)
    sampler = torch.utils.data.RandomSampler(files, replacement=True, num_samples=10**9)
    loader = torch.utils.data.DataLoader(
        files, BATCH_SIZE, sampler=sampler, num_workers=get_worker_count(), pin_memory=DEVICE.type == "cuda"
    )
    iterator = iter(loader)
    while True:
        yield {key: next(iterator)[0].to(DEVICE, non_blocking=True) for key in ("source", "reference", "reference2")}


@pytest.mark.filterwarnings("error:DALI failed")
@pytest.mark.parametrize("contender", [*LOADERS, "torchvision"])
def test_loader(run_benchmark, data_directory, tmp_path, monkeypatch, contender):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("allaprima.engine.data.loader._MAX_CACHE_BYTES", 0)  # decode at every step
    with contextlib.ExitStack() as stack:

        def create_call(source):
            stack.enter_context(contextlib.closing(source))
            return lambda: tuple(batch["source"][0, 0, 0, 0].clone() for batch in itertools.islice(source, STEP_COUNT))

        def build_calls():
            data = DomainData.scan(data_directory, SIZE)
            options = {"seed": 0, "batch": BATCH_SIZE, "steps": range(1, 10**9), "device": DEVICE}
            # torchvision's workers are forked first, before the other contenders start threads.
            (baseline := create_call(iterate_torchvision_batches(data_directory)))()
            return {name: create_call(batches(data, **options, loader=name)) for name in LOADERS} | {
                "torchvision": baseline
            }

        run_benchmark(f"loader-{SIZE}", contender, build_calls, images=3 * BATCH_SIZE * STEP_COUNT, tolerance=None)
