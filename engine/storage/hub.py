"""Distinguishes Hugging Face hub ids from local paths, and downloads a repository's model file."""

import os
import re
from pathlib import Path

from allaprima.engine.errors import UsageError
from allaprima.engine.settings.stored import MODEL_FILE

HUB_PREFIX = "hf://"
_HUB_ID = re.compile(r"(?P<owner>[a-z0-9][\w.-]*)/\w[\w.-]*(@.+)?", re.ASCII | re.IGNORECASE)


def is_hub_id(run: str | Path) -> bool:
    """Return whether `run` is `hf://…`, or a string `owner/name[@revision]` that is not plausibly a local path.

    A mistyped path must not be sent to the hub, where it could select an unrelated model. So `owner` must not exist
    in the working directory, nor be `runs`, the default parent of run directories.
    """
    if not isinstance(run, str):
        return False
    if match := _HUB_ID.fullmatch(run):
        return not (match["owner"] == "runs" or os.path.lexists(match["owner"]) or run.endswith(".safetensors"))
    return run.startswith(HUB_PREFIX)


def download_model(hub_id: str) -> Path:
    """Return the path of the repository's model file in the hub's cache, after downloading it if it has changed."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = hub_id.removeprefix(HUB_PREFIX).partition("@")
    try:
        return Path(hf_hub_download(repository, MODEL_FILE, revision=revision or None))
    except Exception as error:  # the errors of the hub client and of its HTTP library have no common base class
        local = "" if hub_id.startswith(HUB_PREFIX) else "it does not exist locally, and "
        cause = " ".join(str(error).split())
        raise UsageError(f"{hub_id} is not a run: {local}the Hugging Face hub download failed: {cause}") from error
