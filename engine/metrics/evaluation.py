"""Evaluates a stored model, another system's output directory, and an in-memory model during training."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from allaprima.engine.data import TrainingData
from allaprima.engine.data.files import StrPath, list_images
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import Translator, create_translator
from allaprima.engine.metrics import DIRECTORY_METRICS
from allaprima.engine.metrics.directory import DirectoryScorer
from allaprima.engine.metrics.evaluator import EvaluationOptions, Evaluator
from allaprima.engine.metrics.matching import match_outputs
from allaprima.engine.metrics.translations import MANIFEST_FILE, Translation, write_manifest_file
from allaprima.engine.registry import get_model_spec
from allaprima.engine.runtime.device import Runtime, select_device, select_precision
from allaprima.engine.settings import validate_metrics
from allaprima.engine.storage.model import StoredModel
from allaprima.engine.storage.results import MetricResult

MIN_SIZE, MAX_SIZE = 32, 2048  # to which an output directory's images may be resized
MIN_FID_IMAGES = 2048  # with fewer images, the covariance of the 2048 features is singular


def evaluate(
    model: Translator,
    data: StrPath,
    metrics: Sequence[str] | None = None,
    *,
    masks: StrPath | None = None,
    conditions: Sequence[StrPath] = (),
    pairs: StrPath | None = None,
    log: Callable[[str], None] = print,
    **options: Any,
) -> list[MetricResult]:
    """Evaluate `model` on the images in the directory `data`. `options` are the fields of `EvaluationOptions`.

    A metric in `metrics` that cannot be computed raises `UsageError`. If `metrics` is None, every computable metric
    is returned, and the skipped ones are reported through `log`.
    """
    evaluator, dataset = _create_evaluator(model, data, masks, conditions, pairs, log, options)
    choices = validate_metrics(model.settings.model, metrics)
    available_metrics = _select_metrics(choices, bool(metrics), evaluator.prepare_metric, data, log)
    if evaluator.options.generated and evaluator.options.save_outputs:
        raise UsageError("generated and save_outputs exclude each other, because only a model's outputs are saved")
    if evaluator.options.generated:
        _list_translations(evaluator, available_metrics)
    if evaluator.options.save_outputs:
        directory = Path(evaluator.options.save_outputs)
        _check_output_directory(directory, [data, *filter(None, [masks]), *conditions])
        translations = _list_translations(evaluator, available_metrics)
        write_manifest_file(directory / MANIFEST_FILE, translations, evaluator.output_names)

    results = evaluator.run(available_metrics)
    _warn_about_fid(results, log)
    path, split = str(Path(data).resolve()), "val" if "val" in dataset.files else "train"
    return [replace(result, data=path, data_fingerprint=dataset.fingerprint, split=split) for result in results]


def evaluate_directory(
    generated: StrPath,
    sources: StrPath,
    real: StrPath | None = None,
    metrics: Sequence[str] | None = None,
    *,
    pattern: str | None = None,
    size: int = 256,
    limit: int | None = None,
    seed: int = 0,
    inception: str = "torchvision",
    device: str = "auto",
    log: Callable[[str], None] = print,
) -> list[MetricResult]:
    """Score any system's translations in the directory `generated`, which are matched to `sources` by stem.

    `real` has real images of the target domain, and the glob `pattern` selects files of `generated`. All images are
    resized to `size`. `metrics` and `log` are as for `evaluate`.
    """
    if unknown := [metric for metric in metrics or () if metric not in DIRECTORY_METRICS]:
        raise UsageError(f"unknown metric {unknown[0]!r} without a run; choose from {', '.join(DIRECTORY_METRICS)}")
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise UsageError(f"size must be from {MIN_SIZE} to {MAX_SIZE}, not {size}")
    outputs, unmatched = match_outputs(sources, generated, pattern, [real] if real else [])
    if unmatched:
        log(f"note: ignoring images in {generated} that match no source ({len(unmatched):,}), such as {unmatched[0]}")
    real_files = [Path(real, name) for name in list_images(real, exclude=[generated, sources])] if real else []
    origin = {"model": str(Path(generated).resolve()), "data": str(Path(real or sources).resolve())}
    options = {"size": size, "device": select_device(device), "limit": limit, "seed": seed, "origin": origin}
    scorer = DirectoryScorer(outputs, real_files, inception, **options)
    results = scorer.run(
        _select_metrics(metrics or DIRECTORY_METRICS, bool(metrics), scorer.prepare_metric, sources, log)
    )
    _warn_about_fid(results, log)
    return results


def write_manifest(
    model: Translator,
    data: StrPath,
    path: StrPath,
    metrics: Sequence[str] | None = None,
    *,
    masks: StrPath | None = None,
    conditions: Sequence[StrPath] = (),
    pairs: StrPath | None = None,
    log: Callable[[str], None] = print,
    **options: Any,
) -> int:
    """Write the translations that `evaluate` scores with the same arguments to the new CSV file `path`.

    Return their number. No metric network is loaded, and no image is translated.
    """
    if os.path.lexists(path):
        raise UsageError(f"{path} exists; choose another name for the manifest")
    evaluator, _ = _create_evaluator(model, data, masks, conditions, pairs, log, options)
    choices = validate_metrics(model.settings.model, metrics)
    available_metrics = _select_metrics(choices, bool(metrics), evaluator.check_metric, data, log)
    translations = _list_translations(evaluator, available_metrics)
    write_manifest_file(Path(path), translations, evaluator.output_names)
    return len(translations)


def compute_training_metric(
    model: StoredModel, data: TrainingData, metric: str, limit: int = 256, **options: Any
) -> tuple[float, bool]:
    """Return (value, lower_is_better) from a reduced protocol, without changing `model` or the global RNG state."""
    device = next(model.network.parameters()).device
    defaults = EvaluationOptions(limit, outputs=2, inception="torchvision", reduced=True)
    with torch.random.fork_rng(devices=[]):
        translator = create_translator(model, Runtime(device, select_precision(device)))
        evaluator = _get_evaluator_class(translator)(translator, data, replace(defaults, **options))
        evaluator.prepare_metric(*validate_metrics(model.settings.model, [metric]))
        means = [result for result in evaluator.run([metric]) if not result.source_domain]
    result = next((result for result in means if result.metric == metric), means[0])  # `lpips` has another name
    return result.value, result.lower_is_better


def _create_evaluator(
    model: Translator,
    data: StrPath,
    masks: StrPath | None,
    conditions: Sequence[StrPath],
    pairs: StrPath | None,
    log: Callable[[str], None],
    options: dict[str, Any],
) -> tuple[Evaluator, TrainingData]:
    evaluator_class = _get_evaluator_class(model)
    dataset = evaluator_class.scan_dataset(model, data, masks, conditions, pairs)
    if "val" not in dataset.files:
        log(f"note: {data} has no train and val directories, so all images are sources, references and real images")
    return evaluator_class(model, dataset, EvaluationOptions(**options)), dataset


def _select_metrics(
    metrics: Sequence[str],
    are_required: bool,
    prepare: Callable[[str], None],
    data: StrPath,
    log: Callable[[str], None],
) -> list[str]:
    """Return the `metrics` for which `prepare` succeeds. If they `are_required`, a failure raises `UsageError`."""
    available_metrics = []
    for metric in metrics:
        try:
            prepare(metric)
            available_metrics.append(metric)
        except UsageError as error:
            message = f"{error}{getattr(error, 'flag_hint', '')}"
            if are_required:
                raise UsageError(message) from None
            log(f"note: skipping {metric}: {message}")
    if not available_metrics:
        raise UsageError(f"no metric can be computed on {data}")
    return available_metrics


def _warn_about_fid(results: Sequence[MetricResult], log: Callable[[str], None]) -> None:
    set_sizes = [min(result.generated, result.real) for result in results if result.metric == "fid"]
    if (size := min(set_sizes, default=MIN_FID_IMAGES)) < MIN_FID_IMAGES:
        log(f"warning: FID is biased upward below {MIN_FID_IMAGES:,} images per set, and one has {size:,}; prefer KID")


def _list_translations(evaluator: Evaluator, metrics: Sequence[str]) -> list[Translation]:
    if not (translations := list(evaluator.list_translations(metrics))):
        raise UsageError(f"the evaluator of {evaluator.model.settings.model} cannot list, save or read its outputs")
    return translations


def _check_output_directory(directory: Path, input_directories: Sequence[StrPath]) -> None:
    for path in input_directories:
        if directory.resolve().is_relative_to(Path(path).resolve()):
            raise UsageError(f"{directory} is inside {path}, where the outputs would become part of the data set")
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(f"{directory} exists; save the outputs to a new or empty directory")


def _get_evaluator_class(model: Translator) -> type[Evaluator]:
    return resolve_name(get_model_spec(model.settings.model).evaluator)
