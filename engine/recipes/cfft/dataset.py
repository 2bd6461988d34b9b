"""Scans CFFT-GAN's data sets, extracting the content that the user did not provide."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from allaprima.engine.data import ExemplarData
from allaprima.engine.data.exemplars import ExtractFunction
from allaprima.engine.errors import UsageError
from allaprima.engine.extractors.cache import extract_cached
from allaprima.engine.recipes.cfft.settings import CfftSettings
from allaprima.engine.runtime.device import select_device

logger = logging.getLogger(__name__)


def check_mask_settings(settings: CfftSettings) -> None:
    if settings.requires == "masks" and not settings.masks:
        raise UsageError(
            "this preset trains on the paper's class masks: pass --masks DIR, with a file for each photo. "
            "To train on Canny edges instead, omit the preset or pass --requires nothing."
        )
    if settings.mask_ignore is not None and not settings.masks:
        raise UsageError(f"mask_ignore is {settings.mask_ignore}, but there are no masks; pass --masks DIR")


def scan_training_data(settings: CfftSettings, directory: Path, pairs: Path | None) -> tuple[ExemplarData, list[int]]:
    """Return the data set, and the mask channels whose classes occur only in its validation split."""
    names = settings.active_extractors
    extractors = bind_extractors(names, settings.size, select_device(settings.device)) if names else None
    arguments = directory, settings.size, settings.masks, settings.conditions, pairs, settings.real_share
    data = ExemplarData.scan(*arguments, mask_ignore=settings.mask_ignore, extractors=extractors)
    untrained = data.find_untrained_classes()
    log_undetected(data)
    lines = [f"{data.classes[channel].describe()}, as in {path}" for channel, path in untrained.items()]
    _log_list("warning: classes that occur in no training mask, so that the model does not learn them", lines)
    return data, list(untrained)


def bind_extractors(names: Sequence[str], size: int, device: torch.device) -> dict[str, ExtractFunction]:
    """Return the argument `extractors` of `ExemplarData.scan`."""
    return {name: partial(extract_cached, name, size, device) for name in names}


def log_undetected(data: ExemplarData) -> None:
    _log_list("excluding photos with no detected face or person", data.undetected)


def _log_list(summary: str, lines: Sequence[str]) -> None:
    if lines and os.environ.get("RANK", "0") == "0":
        logger.warning("%s (%s):\n  %s", summary, f"{len(lines):,}", "\n  ".join(lines))
