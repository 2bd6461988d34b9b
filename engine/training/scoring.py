"""Evaluation during training: the score of a model, and the file of the best one."""

from pathlib import Path
from typing import Any

from allaprima.engine.data import TrainingData
from allaprima.engine.errors import UsageError
from allaprima.engine.metrics.distances import TooFewImagesError
from allaprima.engine.settings.stored import read_header
from allaprima.engine.storage.model import StoredModel, load_model, save_model
from allaprima.engine.storage.results import ESTIMATORS
from allaprima.engine.training.trainer import Trainer


def compute_score(trainer: Trainer, model: StoredModel, data: TrainingData, **options: Any) -> tuple[float, bool]:
    """Return (value, lower_is_better) of the run's metric for `model`."""
    from allaprima.engine.metrics.evaluation import compute_training_metric  # slow to import, and rarely needed

    options |= trainer.settings.model_dump(include={"vgg"})
    return compute_training_metric(model, data, trainer.settings.metric, **options)


def should_disable(trainer: Trainer, data: TrainingData, step: int) -> bool:
    """Try the metric on two images, so that missing weights are an error now instead of days later.

    Return True if `data` has too few images for an evaluation that only a preset or the stored settings request.
    """
    if not trainer.settings.evaluate_every:
        return False
    try:
        compute_score(trainer, trainer.export_model(step), data, limit=2)
    except TooFewImagesError as error:
        if trainer.settings.model_fields_set & {"evaluate_every", "metric"}:
            raise UsageError(f"{error}. Add images, choose another --metric, or pass --evaluate-every 0") from None
        print(f"Note: {error}. Training continues with --evaluate-every 0.")
        return True
    return False


def rescore_best_model(path: Path, trainer: Trainer, data: TrainingData) -> str | None:
    """Replace the score in the file `path` if it is from a former estimator of the metric, and return a warning."""
    metric, header = trainer.settings.metric, read_header(path) if path.exists() else {}
    if header.get("metric") != metric or header.get("estimator") == ESTIMATORS.get(metric):
        return None
    model = load_model(path)
    model.network.to(trainer.runtime.device)
    score = compute_score(trainer, model, data)[0]
    _save_best_model(path, model, metric, score)
    return (
        f"Earlier values of {metric} are from a former estimator, and not comparable. "
        f"The best model, of step {model.step}, now scores {score:.5g} instead of {header['score']:.5g}."
    )


def update_best_model(path: Path, model: StoredModel, metric: str, score: float, lower_is_better: bool) -> None:
    """Save `model` as `path`, unless the model in that file scores at least as well on `metric`."""
    if path.exists():
        best = read_header(path)
        if best["metric"] != metric:  # the scores are not comparable, so keep both models
            path.rename(path.with_stem(f"best-{best['metric']}-{best['step']:07d}"))
        elif score >= best["score"] if lower_is_better else score <= best["score"]:
            return
    _save_best_model(path, model, metric, score)


def _save_best_model(path: Path, model: StoredModel, metric: str, score: float) -> None:
    save_model(path, model, metric=metric, estimator=ESTIMATORS.get(metric), score=score)
