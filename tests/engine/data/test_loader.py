import contextlib
import itertools
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from allaprima.engine.data import DomainData, ExemplarData, batches, decode, read_tensor, select_loader
from allaprima.engine.data.augment import sample_resized_crops
from allaprima.engine.errors import UsageError
from tests.engine.data.helpers import (
    create_constant_image,
    create_image,
    get_gray_levels,
    load_batch,
    save_image,
    write_images,
)


@pytest.fixture(params=["domains", "edges", "masks"])
def data(request, tmp_path):
    for index, (width, height) in enumerate([(32, 32), (90, 50), (41, 77), (20, 24), (64, 64)]):
        name = f"{'ab'[index % 2]}/{index}"
        save_image(create_image(index, width, height), tmp_path / "photos" / f"{name}.{'jpg' if index % 4 else 'png'}")
        save_image(
            create_image(index, width, height).convert("L").point(lambda v: v // 64), tmp_path / "masks" / f"{name}.png"
        )
    if request.param == "domains":
        return DomainData.scan(tmp_path / "photos", 32)
    if request.param == "edges":
        return ExemplarData.scan(tmp_path / "photos", 32)
    return ExemplarData.scan(tmp_path / "photos", 32, tmp_path / "masks", [tmp_path / "masks"])


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_batch_depends_only_on_seed_and_step(data, loader, monkeypatch):
    state = torch.get_rng_state()
    run = list(batches(data, seed=3, batch=7, steps=range(1, 9), loader=loader))
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr("allaprima.engine.data.loader._MAX_CACHE_BYTES", 0)
    for step in (1, 8):  # later batches must not overwrite the first
        assert_equal(load_batch(data, 7, step, seed=3, loader=loader), run[step - 1])
    key = next(iter(run[0]))
    assert not torch.equal(run[0][key], run[1][key])
    assert not torch.equal(run[0][key], load_batch(data, 7, seed=-4)[key])


@pytest.mark.parametrize("ranks", [2, 3])
def test_shards_concatenate_to_global_batch(data, loader, ranks):
    shards = [load_batch(data, 8, rank=rank, ranks=ranks, loader=loader) for rank in range(ranks)]
    assert_equal(
        {key: torch.cat([shard[key] for shard in shards]) for key in shards[0]}, load_batch(data, 8, loader=loader)
    )


def test_batch_memory_format_and_value_range(data):
    for batch in (load_batch(data), data.load_preview(4, "cpu")):
        assert batch.keys() == load_batch(data).keys()
        for tensor in batch.values():
            assert len(tensor) == 4
            if tensor.ndim == 4:
                assert (tensor.dtype, tensor.shape[2:]) == (torch.float32, (32, 32))
                assert tensor.is_contiguous(memory_format=torch.channels_last)
                assert tensor.abs().max() <= 1


def test_fingerprint_and_batches_match_version_0_1_0(tmp_path):
    """Stored runs resume only if these values, which version 0.1.0 computed, stay the same."""
    for index, name in enumerate(itertools.product(("train", "val"), "ab", ("0.ppm", "1.ppm", "2.ppm"))):
        tmp_path.joinpath(*name).parent.mkdir(parents=True, exist_ok=True)
        tmp_path.joinpath(*name).write_bytes(b"P6 48 32 255 " + np.random.RandomState(index).bytes(48 * 32 * 3))
    domains, exemplars = DomainData.scan(tmp_path, 32), ExemplarData.scan(tmp_path, 32, real_share=0.5)
    assert domains.fingerprint == exemplars.fingerprint == "04bda73581bba6789c277d39033cbab5"
    batch = load_batch(domains, seed=1, step=2) | load_batch(exemplars, seed=1, step=2)
    expected = {
        "source": [0.459, 0.043, 0.984, 0.459],
        "reference": [0.281, 0.224, -0.626, 0.796],
        "reference2": [0.984, 0.106, 0.773, -0.231],
        "photo": [0.519, 0.468, -0.508, 0.175],
        "exemplar": [-1.0, -0.517, 0.152, 0.356],
    }
    for key, pixels in expected.items():
        assert batch[key][:, 0, 5, 7].tolist() == pytest.approx(pixels, abs=1e-3)


def test_cached_crops_match_uncached_crops(tmp_path, monkeypatch):
    save_image(create_image(0, 96, 32), tmp_path / "0.png")
    data, options = ExemplarData.scan(tmp_path, 32), {"seed": 0, "batch": 8, "steps": range(1, 9)}
    cached = list(batches(data, **options))
    monkeypatch.setattr("allaprima.engine.data.loader._MAX_CACHE_BYTES", 0)
    assert_equal(cached, list(batches(data, **options)))


def test_exemplar_preview_uses_validation_split(tmp_path):
    preview = ExemplarData.scan(write_images(tmp_path, "train/1.png", "val/1.png", "val/2.png"), 32).load_preview(
        1, "cpu"
    )
    for key, name in (("photo", "val/1.png"), ("exemplar", "val/2.png")):
        torch.testing.assert_close(preview[key], read_tensor(tmp_path / name, 32))


def test_autocast_does_not_change_batches(data):
    with torch.autocast("cpu", torch.bfloat16):
        actual = load_batch(data)
    assert_equal(actual, load_batch(data))


def test_augmentation_does_not_synchronize(data):
    assert all(tensor.is_meta for tensor in load_batch(data, device="meta").values())


@pytest.mark.gpu
def test_gpu_batches_match_cpu_without_synchronizing(data, loader):
    options = {"seed": 0, "batch": 8, "steps": range(1, 9)}
    torch.cuda.set_sync_debug_mode("error")
    try:
        run = list(batches(data, **options, device="cuda", loader=loader))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for actual, expected in zip(run, batches(data, **options), strict=True):
        for key, tensor in actual.items():
            assert tensor.is_cuda
            assert (tensor.cpu() - expected[key]).float().abs().mean() < 0.02


def test_close_joins_worker_threads(data, loader):
    before = set(threading.enumerate())
    with contextlib.closing(batches(data, seed=0, batch=4, steps=range(1, 10**9), loader=loader)) as iterator:
        next(iterator)
        assert set(threading.enumerate()) > before
    assert set(threading.enumerate()) <= before


def test_domains_are_balanced_and_labeled(tmp_path, loader):
    for level in range(10, 20):
        save_image(create_constant_image(level), tmp_path / "many" / f"{level}.jpg", quality=100)
    save_image(create_constant_image(200), tmp_path / "one" / "200.jpg", quality=100)
    batch = load_batch(DomainData.scan(tmp_path, 32), 400, loader=loader)
    source, reference, reference2 = (get_gray_levels(batch[key]) for key in ("source", "reference", "reference2"))
    assert torch.equal(source == 200, batch["source_domain"] == 1)
    assert torch.equal(reference == 200, batch["target_domain"] == 1)
    assert torch.equal(reference2 == 200, reference == 200)
    assert (2 * batch["source_domain"] + batch["target_domain"]).bincount().min() > 70
    assert len(set(zip(reference.tolist(), reference2.tolist(), strict=True))) == len(reference2.unique()) == 11
    assert (reference != reference2).any()


def test_crop_distribution_matches_stargan():
    matrices = sample_resized_crops(np.random.default_rng(0).random((4000, 6)))
    width, height = np.abs(matrices[:, 0, 0]), matrices[:, 1, 1]
    assert 0.47 < (width * height < 1).mean() < 0.53
    assert 0.47 < (matrices[:, 0, 0] < 0).mean() < 0.53
    assert 0.7999 < (width * height).min() < 0.81
    assert 0.8999 < (width / height).min() < 0.91 < 1.09 < (width / height).max() < 1.1001
    assert np.abs(matrices).sum(2).max() < 1.0001  # inside the image


def test_aspect_ratio_is_preserved(tmp_path, loader):
    for name, (height, width) in {"wide": (64, 160), "tall": (160, 64)}.items():
        y, x = np.ogrid[:height, :width]
        disk = np.hypot(y - height / 2, x - width / 2) < 16
        save_image(Image.fromarray(disk).convert("RGB"), tmp_path / name / "disk.jpg", quality=95)
    inside = load_batch(DomainData.scan(tmp_path, 64), 16, loader=loader)["source"][:, 0] > 0
    aspect = inside.any(1).sum(1) / inside.any(2).sum(1)
    assert 0.85 < aspect.min() <= aspect.max() < 1.15


def test_crops_of_large_photos_are_not_upsampled(tmp_path):
    y, x = np.ogrid[:256, :256]
    for name in "ab":  # slanted, so that edges fall at every fraction of a pixel
        save_image(Image.fromarray((x + 0.1 * y) // 32 % 2 == 0), tmp_path / name / "bars.png")
    data = DomainData.scan(tmp_path, 64)
    cropped = torch.from_numpy(data.sample_batch(0, 1, 64, slice(None)).affine_matrices[:64, 1, 1] < 1)
    steps = load_batch(data, 64)["source"].diff(dim=3).abs()
    sharpness = steps.square().sum((1, 2, 3)) / steps.sum((1, 2, 3))  # 2 for an edge one pixel wide
    assert sharpness[cropped].mean() > 0.9 * sharpness[~cropped].mean()


def test_preview_is_unaugmented_validation_data(tmp_path):
    data = DomainData.scan(write_images(tmp_path, "train/a/1.png", "train/b/1.png", "val/a/1.png", "val/a/2.png"), 32)
    preview = data.load_preview(2, "cpu")
    assert preview["target_domain"].tolist() == [0, 1]
    assert_equal(preview["source"][:1], read_tensor(tmp_path / "val/a/1.png", 32))
    assert_equal(preview["reference"][:1], read_tensor(tmp_path / "val/a/2.png", 32))
    assert_equal(preview["reference"][1:], read_tensor(tmp_path / "train/b/1.png", 32))


def test_file_deleted_after_scan_raises_error(tmp_path, loader):
    data = DomainData.scan(write_images(tmp_path, "a/1.jpg", "b/deleted.jpg"), 32)
    (tmp_path / "b/deleted.jpg").unlink()
    with pytest.raises((UsageError, OSError), match=r"deleted\.jpg"):
        load_batch(data, 8, loader=loader)


def test_dali_failure_falls_back_to_pillow(tmp_path):
    pytest.importorskip("nvidia.dali")
    data = DomainData.scan(write_images(tmp_path, "a/1.jpg", "b/1.jpg"), 32)
    save_image(create_image().quantize(), tmp_path / "b/1.jpg", "GIF")
    options = {"seed": 0, "batch": 4, "steps": range(1, 7)}
    with pytest.warns(UserWarning, match="DALI failed") as records:
        actual = list(batches(data, **options, loader="dali"))
    assert len(records) == 1
    assert_equal(actual, list(batches(data, **options, loader="pillow")))


def test_dali_gpu_pipeline_is_valid_and_uses_one_decoder():
    dali = pytest.importorskip("nvidia.dali")
    with mock.patch("nvidia.dali.fn.decoders.image", wraps=dali.fn.decoders.image) as decoder:
        assert b"mixed" in decode.define_pipeline(64, 4, torch.device("cuda")).serialize()
    assert decoder.call_args.kwargs["hw_decoder_load"] == 0


def test_invalid_arguments_raise_usage_error(tmp_path, monkeypatch):
    data = DomainData.scan(write_images(tmp_path, "a/1.png", "b/1.png"), 32)
    with pytest.raises(UsageError, match="across 4 ranks"):
        load_batch(data, 2, ranks=4)
    with pytest.raises(UsageError, match="unknown loader"):
        load_batch(data, loader="opencv")
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    assert select_loader("auto", torch.device("cuda")) == "pillow"
    with pytest.raises(UsageError, match="needs the `dali` extra"):
        load_batch(data, loader="dali")
