"""Locates and downloads the weights of every pretrained network. With `HF_HUB_OFFLINE`, no host gets a request."""

import bz2
import hashlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from allaprima.engine.errors import UsageError


class HubFile(NamedTuple):
    repository: str
    filename: str = "model.safetensors"
    revision: str = "main"


class WeightsFile(NamedTuple):
    network: str  # for error messages
    source: HubFile | str  # a file on the Hugging Face hub, or a URL
    sha256: str = ""  # the hash or a prefix of it, after decompression; if empty, the file is not verified
    system_path: Path | None = None  # where a distribution's package installs the same file

    @property
    def torch_hub_path(self) -> Path:
        """The path at which torchvision and pytorch-fid look for the file."""
        name = self.source.filename if isinstance(self.source, HubFile) else PurePosixPath(self.source).name
        return Path(torch.hub.get_dir(), "checkpoints", name.removesuffix(".bz2"))


class MissingWeightsError(UsageError):
    """The weights of a pretrained network are not cached and cannot be downloaded, or are corrupt."""

    flag_hint = ""  # a suffix for the message that applies to `engine.evaluate` only


def load_weights[T](file: WeightsFile, read_file: Callable[[Path], T], *, hint: str = "", flag: str = "") -> T:
    """Call `read_file` on a local copy of `file`, which is downloaded if there is none.

    A failure raises `MissingWeightsError`. `hint` replaces its download instructions, and `flag` is an option of
    `engine.evaluate` that selects another network.
    """
    try:
        return read_file(_fetch_file(file))
    except Exception as cause:  # the HTTP clients and file readers have no narrower common base class
        summary = str(cause).strip().partition("\n")[0].removesuffix(".")
        message = f"Failed to load pretrained weights for {file.network}: {summary}. {hint or _describe_download(file)}"
        error = MissingWeightsError(message)
        error.flag_hint = flag and f", or pass {flag}"
        raise error from cause


def load_hub_weights(network: str, repository: str) -> dict[str, Tensor]:
    """Return the state dict in `repository`."""
    return load_weights(WeightsFile(network, HubFile(repository)), safetensors.torch.load_file)


def _fetch_file(file: WeightsFile) -> Path:
    # The hash identifies a copy outside the hub's cache, such as one that the user downloaded on another machine.
    for path in (file.torch_hub_path, file.system_path):
        if file.sha256 and path and path.is_file() and _has_hash(path, file.sha256):
            return path
    if isinstance(file.source, HubFile):
        path = _fetch_hub_file(file.source)
    elif not (path := file.torch_hub_path).exists():
        _download_url(file.source, file.sha256, path)
    if not _has_hash(path, file.sha256):
        raise OSError(f"{path.resolve()} does not have the SHA-256 {file.sha256}; delete it")
    return path


def _fetch_hub_file(file: HubFile) -> Path:
    """A cached file needs no network request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(file.repository, file.filename, revision=file.revision), str):
        return Path(cached)
    _check_online()
    return Path(hf_hub_download(file.repository, file.filename, revision=file.revision))


def _download_url(url: str, sha256: str, path: Path) -> None:
    _check_online()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".downloading-", dir=path.parent) as directory:
        download, decompressed = Path(directory, "download"), Path(directory, "decompressed")
        torch.hub.download_url_to_file(url, str(download))
        if url.endswith(".bz2"):
            with bz2.open(download) as source, decompressed.open("wb") as target:
                shutil.copyfileobj(source, target)
            decompressed.replace(download)
        if not _has_hash(download, sha256):
            raise OSError(f"the download does not have the SHA-256 {sha256}")
        download.replace(path)


def _check_online() -> None:
    from huggingface_hub import is_offline_mode

    if is_offline_mode():
        raise ConnectionError("they are not cached, and HF_HUB_OFFLINE is set")


def _has_hash(path: Path, sha256: str) -> bool:
    if not sha256:
        return True
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest().startswith(sha256)


def _describe_download(file: WeightsFile) -> str:
    if isinstance(source := file.source, HubFile):
        return f"Run `hf download {source.repository} {source.filename} --revision {source.revision}` online"
    return f"{'Decompress' if source.endswith('.bz2') else 'Put'} {source} in {file.torch_hub_path.parent}"
