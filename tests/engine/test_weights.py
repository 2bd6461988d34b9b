"""The download path of pretrained weights. URLs are local files and the hub is a mock, so no test opens a socket."""

import bz2
import hashlib
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from allaprima.engine.extractors.base import ExtractorUnavailableError, load_extractor
from allaprima.engine.pretrained import metric_networks
from allaprima.engine.pretrained.vgg import load_vgg
from allaprima.engine.pretrained.weights import (
    HubFile,
    MissingWeightsError,
    WeightsFile,
    load_hub_weights,
    load_weights,
)
from tests.engine.hub import mock_hub

SHA256 = hashlib.sha256(b"weights").hexdigest()
HUB_FILE = WeightsFile("HED", HubFile("owner/name", "weights.pth"), SHA256)


@pytest.fixture(autouse=True)
def torch_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return tmp_path / "torch/hub/checkpoints"


@pytest.fixture(autouse=True)
def hub_requests(tmp_path):
    (repository := tmp_path / "repository").mkdir()
    (repository / "weights.pth").write_bytes(b"weights")
    with mock_hub({"owner/name/resolve/main": repository}, tmp_path / "hub") as requested_paths:
        yield requested_paths


def enable_offline_mode():
    return mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def publish_file(path):
    path.write_bytes(bz2.compress(b"weights") if path.suffix == ".bz2" else b"weights")
    return WeightsFile("dlib", path.as_uri(), SHA256)


@pytest.mark.parametrize("name", ["weights.dat", "weights.dat.bz2"])
def test_url_is_downloaded_once(tmp_path, torch_directory, name):
    file = publish_file(tmp_path / name)
    assert load_weights(file, Path.read_bytes) == b"weights"
    (tmp_path / name).unlink()
    with enable_offline_mode():
        assert [load_weights(file, Path)] == list(torch_directory.iterdir()) == [torch_directory / "weights.dat"]
    (torch_directory / "weights.dat").write_bytes(b"weight")
    with pytest.raises(MissingWeightsError, match=r"weights\.dat does not have the SHA-256"):
        load_weights(file, Path)


@pytest.mark.parametrize("contents", [None, b"<html>", bz2.compress(b"weights")[:-5], bz2.compress(b"other")])
def test_failed_download_leaves_no_file(tmp_path, torch_directory, contents):
    file = publish_file(path := tmp_path / "weights.dat.bz2")
    path.write_bytes(contents) if contents else path.unlink()
    with pytest.raises(MissingWeightsError, match=r"Decompress .*weights\.dat\.bz2 in .*checkpoints$"):
        load_weights(file, Path)
    assert not list(torch_directory.iterdir())


def test_hub_file_is_downloaded_once_and_verified(tmp_path, hub_requests):
    path = load_weights(HUB_FILE, Path)
    assert path.is_relative_to(tmp_path / "hub") and path.read_bytes() == b"weights"
    hub_requests.clear()
    assert load_weights(HUB_FILE, Path) == path and not hub_requests
    path.write_bytes(b"weight")
    with pytest.raises(MissingWeightsError, match="does not have the SHA-256"):
        load_weights(HUB_FILE, Path)


def test_hub_file_in_torch_directory_is_used_only_if_its_hash_matches(tmp_path, torch_directory, hub_requests):
    torch_directory.mkdir(parents=True)
    copy = Path(shutil.copy(tmp_path / "repository/weights.pth", torch_directory))
    assert load_weights(HUB_FILE, Path) == copy and not hub_requests
    assert load_weights(HUB_FILE._replace(sha256=""), Path) != copy
    copy.write_bytes(b"other")
    assert load_weights(HUB_FILE, Path.read_bytes) == b"weights"


@pytest.mark.parametrize(
    ("load", "arguments"),
    [
        *((load_extractor, (name, 32, torch.device("cpu"))) for name in ("sketches", "poses", "face-edges")),
        (metric_networks.Lpips, ("alex",)),
        (metric_networks.Lpips, ("vgg",)),
        (metric_networks.StandardInception, ()),
        (metric_networks.TorchvisionInception, ()),
        (metric_networks.Dinov2, (112,)),
        (load_vgg, ("vgg19",)),
        (load_hub_weights, ("ResNet-18", "timm/resnet18.a1_in1k")),
    ],
)
def test_offline_mode_sends_no_request(monkeypatch, hub_requests, load, arguments):
    from allaprima.engine.extractors import faces

    monkeypatch.setattr(faces, "WEIGHTS", faces.WEIGHTS._replace(system_path=None))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download := mock.Mock(side_effect=OSError))
    error_class = ExtractorUnavailableError if load is load_extractor else MissingWeightsError
    with enable_offline_mode(), pytest.raises(error_class, match="not cached, and HF_HUB_OFFLINE is set"):
        load(*arguments)
    assert not download.called and not hub_requests
