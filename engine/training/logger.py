"""Rank 0's outputs during training: the progress bar, the log, TensorBoard events, sample grids and evaluations."""

import math
import sys
import time
from collections import deque
from statistics import fmean
from typing import Any, NamedTuple

import torch
from PIL import Image
from tqdm import tqdm

from allaprima.engine.data import TrainingData
from allaprima.engine.report.events import EventWriter
from allaprima.engine.report.labels import label_preview
from allaprima.engine.report.page import compute_refresh_interval, write_report
from allaprima.engine.storage.directory import RunDirectory
from allaprima.engine.storage.files import write_atomic
from allaprima.engine.storage.grids import SampleGrid, encode_png
from allaprima.engine.storage.log import append_records
from allaprima.engine.training import scoring
from allaprima.engine.training.advice import DurationEstimator
from allaprima.engine.training.callbacks import TrainingEvent
from allaprima.engine.training.checkpoints import DivergenceError
from allaprima.engine.training.health import check_sample_health
from allaprima.engine.training.recipe import LossTerms
from allaprima.engine.training.trainer import Trainer

LogRecord = dict[str, Any]

MAX_DATA_WAIT = 0.05  # mean fraction of a step
MIN_DATA_WAIT_STEPS = 10
PROGRESS_FORMAT = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, {remaining} left{postfix}"


class PendingStep(NamedTuple):
    """A step whose losses are still on the device."""

    step: int
    data_seconds: float
    loss_names: list[str]
    values: torch.Tensor  # the losses, then the number of skipped updates
    learning_rates: dict[str, float | torch.Tensor]  # by optimizer; apex keeps them on the device


class TrainingLogger:
    def __init__(
        self, run: RunDirectory, trainer: Trainer, data: TrainingData, saved_step: int, hardware: dict[str, str]
    ) -> None:
        self.run, self.trainer, self.data, self.settings = run, trainer, data, trainer.settings
        self.first_step, self.hardware, self.are_settings_stored = saved_step + 1, hardware, False
        self.pending: list[PendingStep] = []
        self.estimator, self.next_report_time = DurationEstimator(self.settings, self.first_step), 0.0
        self.data_waits: deque[float] = deque(maxlen=200)
        preview_count = 6 if self.settings.size <= 128 else 4
        self.preview = data.load_preview(preview_count, trainer.runtime.device)
        self.labels = label_preview(data, preview_count)
        self.events = EventWriter(run.path, self.first_step)
        self.progress = tqdm(
            total=self.settings.steps, initial=saved_step, bar_format=PROGRESS_FORMAT, mininterval=1, dynamic_ncols=True
        )

    def add_step(self, step: int, start_time: float, data_seconds: float, terms: LossTerms) -> None:
        """Buffer a step's losses without synchronizing with the device."""
        if not self.pending:
            self.start_time = start_time
        values = torch.stack([*terms.values(), self.trainer.skipped_count])
        rates = {name: optimizer.param_groups[0]["lr"] for name, optimizer in self.trainer.optimizers.items()}
        rates = {name: rate.clone() if isinstance(rate, torch.Tensor) else rate for name, rate in rates.items()}
        self.pending.append(PendingStep(step, data_seconds, [f"loss/{name}" for name in terms], values, rates))

    def flush(self, *, sample: bool = False, evaluate: bool = False) -> list[TrainingEvent]:
        """Log the buffered steps, with a sample grid and an evaluation at the last one if requested."""
        if not self.pending:
            return []
        records = self._read_pending()
        if not self.are_settings_stored:  # only now, so that settings with which no step succeeds are not stored
            self.run.write_settings(self.settings, self.data, self.trainer.dataset_info, self.hardware)
            self.are_settings_stored = True
        self.pending = []
        last, step, samples = records[-1], records[-1]["step"], None
        self.data_waits.extend(record["data_wait"] for record in records if record["step"] > self.first_step)
        try:
            if sample:
                samples = self._write_samples(step, last)
            elif step == self.first_step:
                self._generate_samples()  # a run resumed on a smaller device runs out of memory now, and not later
            if evaluate:
                self._evaluate(step, last)
        finally:  # these steps are saved even if sampling or evaluation fails
            append_records(self.run.log, records)
            for record in records:
                self.events.add_record(record)
        self.progress.set_postfix_str(f"{last['images_per_second']:.3g} images/s", refresh=False)
        self.progress.update(len(records))
        for warning in last.get("warnings", ()):
            self._print(f"Step {step}: {warning}")
        seconds_per_step = self.settings.batch / last["images_per_second"]
        if estimate := self.estimator.add_timing(range(records[0]["step"], step + 1), seconds_per_step):
            self._print(estimate)
        return [TrainingEvent.from_record(x, samples if x is last else None, self.settings) for x in records]

    def update_report(self, *, force: bool) -> None:
        """Write the report if `force` is true or the report's interval has passed."""
        start_time = time.perf_counter()
        if force or start_time >= self.next_report_time:
            write_report(self.run.path)
            self.next_report_time = start_time + compute_refresh_interval(time.perf_counter() - start_time)

    def close(self) -> None:
        self.progress.close()
        self.events.close()

    def _print(self, message: str) -> None:
        self.progress.write(message)
        sys.stdout.flush()  # a redirected stream would otherwise hold the message until the run ends

    def _read_pending(self) -> list[LogRecord]:
        rows = [pending.values.tolist() for pending in self.pending]
        seconds = (time.perf_counter() - self.start_time) / len(rows)
        records = []
        for (step, data_seconds, names, _, rates), (*values, skipped_count) in zip(self.pending, rows, strict=True):
            losses = dict(zip(names, values, strict=True))
            if name := next((name for name, value in losses.items() if not math.isfinite(value)), None):
                raise DivergenceError(f"{name} is {losses[name]} at step {step}. The last checkpoint is unchanged")
            speed = {"images_per_second": self.settings.batch / seconds, "data_wait": min(1.0, data_seconds / seconds)}
            schedule = {f"learning_rate/{name}": float(rate) for name, rate in rates.items()}
            records.append({"step": step, **speed, "skipped": int(skipped_count), **schedule, **losses})
        return records

    def _generate_samples(self) -> SampleGrid:
        with torch.no_grad(), self.trainer.runtime.autocast():
            return self.trainer.recipe.generate_samples(self.trainer.ema_model, self.preview)

    def _write_samples(self, step: int, record: LogRecord) -> Image.Image:
        """Write and return the sample grid, and add its statistics and warnings to `record`."""
        grid, path = self._generate_samples(), self.run.get_sample_path(step)
        image = grid.to_image()
        matches_preview = grid.outputs.shape[:2] == tuple(map(len, self.labels))
        write_atomic(path, encode_png(image, pnginfo=self.labels.to_png_info() if matches_preview else None))
        self.events.add_sample_grid(step, path)
        record |= check_sample_health(grid, step)
        if len(self.data_waits) >= MIN_DATA_WAIT_STEPS and fmean(self.data_waits) > MAX_DATA_WAIT:
            record["warnings"].append("Training waits for data.")
        return image

    def _compute_metric(self, step: int) -> tuple[float, bool]:
        return scoring.compute_score(self.trainer, self.trainer.export_model(step), self.data)

    def _evaluate(self, step: int, record: LogRecord) -> None:
        """Add the metric to `record`, and save the model if it is the best so far."""
        (value, lower_is_better), metric = self._compute_metric(step), self.settings.metric
        if not math.isfinite(value):
            record.setdefault("warnings", []).append(f"{metric} is {value}.")
            return
        record[f"metric/{metric}"] = value
        if warning := scoring.rescore_best_model(self.run.best, self.trainer, self.data):
            record.setdefault("warnings", []).append(warning)
        scoring.update_best_model(self.run.best, self.trainer.export_model(step), metric, value, lower_is_better)
