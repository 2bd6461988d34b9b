import os

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from allaprima.engine.data.augment import normalize_pixels
from allaprima.engine.data.demo import load_demo_photos
from allaprima.engine.errors import UsageError
from allaprima.engine.pretrained.vgg import compute_layer_gains, load_vgg, load_vgg_weights
from bench.baselines.vgg import create_vgg_weights


@pytest.fixture(scope="module")
def weights():
    return create_vgg_weights((2, 2, 3, 3, 2))


def test_gains_scale_layers_to_requested_means():
    vgg = load_vgg("vgg16")
    # Another size and filter than the gains were measured with.
    pixels = [
        torch.frombuffer(bytearray(p.resize((64, 64), 2).tobytes()), dtype=torch.uint8)
        for p in load_demo_photos().values()
    ]
    maps = vgg(normalize_pixels(torch.stack(pixels).view(-1, 64, 64, 3).permute(0, 3, 1, 2)))
    expected = [1000, 300, 100, 30, 10]
    assert [
        float(x.mean() * gain) for x, gain in zip(maps, compute_layer_gains(vgg, expected), strict=True)
    ] == pytest.approx(expected, rel=0.5)


@pytest.mark.parametrize("form", ["safetensors", "torchvision", "legacy", "features", "parallel"])
def test_common_state_dict_layouts_load(tmp_path, weights, form):
    path = tmp_path / ("vgg.safetensors" if form == "safetensors" else "vgg.pth")
    prefix = {"features": "", "parallel": "module.features."}.get(form, "features.")
    state = {key.replace("features.", prefix): value for key, value in weights.items()}
    state["classifier.0.weight"] = torch.zeros(2, 2)
    if form == "safetensors":
        save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=form != "legacy")
    actual = load_vgg_weights(path)
    assert actual.keys() == weights.keys()
    assert all(torch.equal(actual[key], weights[key]) for key in weights)


class UnsafePickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("absent.pth", lambda path: None, "do not exist"),
        ("directory", lambda path: path.mkdir(), "are not a file"),
        ("empty.pth", lambda path: path.touch(), "is not a safetensors file"),
        ("page.safetensors", lambda path: path.write_text("<html>"), "is not a safetensors file"),
        ("list.pth", lambda path: torch.save([torch.zeros(1)], path), "is not a safetensors file"),
        ("code.pth", lambda path: torch.save(UnsafePickle(path.with_name("ran")), path), "is not a safetensors file"),
        ("caffe.pth", lambda path: torch.save({"conv1_1.weight": torch.zeros(1)}, path), "lacks features.0.weight"),
    ],
)
def test_invalid_files_raise_usage_error(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(UsageError, match=f"{name} .*{cause}.*--vgg FILE"):
        load_vgg(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_degenerate_weights_are_rejected(tmp_path, weights):
    save_file(weights | {"features.2.bias": torch.full((64,), torch.nan)}, tmp_path / "nan.safetensors")
    with pytest.raises(UsageError, match=r"features\.2\.bias is not finite"):
        load_vgg(tmp_path / "nan.safetensors")
    save_file(weights | {"features.26.bias": torch.full((512,), -1e6)}, tmp_path / "dead.safetensors")
    with pytest.raises(UsageError, match="give no features"):
        compute_layer_gains(load_vgg(tmp_path / "dead.safetensors"), [100] * 5)


def test_download_error_names_vgg_flag(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route\nand a page of detail")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(UsageError, match=r"timm/vgg19\.tv_in1k: no route\. Pass --vgg FILE"):
        load_vgg("vgg19")
