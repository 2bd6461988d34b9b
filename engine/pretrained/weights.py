"""Downloads pretrained weights from the Hugging Face hub, and reports a failure as a usage error."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from torch import Tensor

from allaprima.engine.errors import UsageError

HUB_FILE = "model.safetensors"


class MissingWeightsError(UsageError):
    """The weights of a pretrained network are not cached and cannot be downloaded."""

    flag_hint = ""  # a suffix for the message that applies to `engine.evaluate` only


@contextmanager
def wrap_load_errors(network: str, hint: str, alternative_flag: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # the HTTP clients and file readers have no narrower common base class
        summary = str(cause).partition("\n")[0]
        error = MissingWeightsError(f"Failed to load pretrained weights for {network}: {summary}. {hint}")
        error.flag_hint = alternative_flag and f", or pass {alternative_flag}"
        raise error from None


def fetch_hub_file(repository: str) -> Path:
    """Return the path of the weights in `repository`. A cached file needs no network request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, HUB_FILE)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, HUB_FILE))


def load_hub_weights(network: str, repository: str) -> dict[str, Tensor]:
    """Return the state dict in `repository`."""
    with wrap_load_errors(network, f"Run `hf download {repository}` with network access."):
        return safetensors.torch.load_file(fetch_hub_file(repository))
