"""The run directory: its paths, its lock, and the checks that protect an existing run."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomlkit
from filelock import FileLock, Timeout

from allaprima.engine.data import TrainingData
from allaprima.engine.data.rules import LATEST_RULES
from allaprima.engine.errors import UsageError
from allaprima.engine.settings import Settings, validate_settings
from allaprima.engine.settings.stored import FORMAT, MODEL_FILE, RUN_FILE, SETTINGS_FILE, DatasetInfo, read_run_record
from allaprima.engine.storage.files import remove_partial_files, write_atomic
from allaprima.engine.storage.log import truncate_log


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record, self.settings, self.log = path / RUN_FILE, path / SETTINGS_FILE, path / "log.jsonl"
        self.model, self.best = path / MODEL_FILE, path / "best.safetensors"
        self.checkpoints, self.samples, self.demo_data = path / "checkpoints", path / "samples", path / "demo-data"

    def get_checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"{step:07d}.safetensors"

    def get_sample_path(self, step: int) -> Path:
        return self.samples / f"{step:07d}.png"

    def get_last_saved_step(self) -> int:
        """Return the step of the newest checkpoint, or 0."""
        return max(_list_steps(self.checkpoints, ".safetensors"), default=0)

    def read_rules_version(self) -> int:
        """Return the version of the data rules that the run was trained with, or the latest if it has saved nothing."""
        is_trained = self.record.exists() and (self.get_last_saved_step() or self.model.exists())
        return read_run_record(self.path).get("data_rules", 1) if is_trained else LATEST_RULES

    @contextmanager
    def acquire_lock(self, settings: Settings) -> Iterator[None]:
        """Lock the directory. Raise `UsageError` if training with `settings` would overwrite other work."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(f"another process is training in {self.path}") from None
        try:
            self._check_settings(settings)
            yield
        finally:
            lock.release()
            if is_new and all(path.name == ".lock" for path in self.path.iterdir()):
                shutil.rmtree(self.path)

    def check_data(self, data: TrainingData, info: DatasetInfo) -> None:
        """Raise `UsageError` if the run has a checkpoint from different data."""
        if not self.get_last_saved_step():
            return
        record = read_run_record(self.path)
        if record["fingerprint"] != data.fingerprint:
            raise UsageError(
                f"{self.path} was trained on other data ({record['data']}); files were added, removed, renamed or "
                f"changed (now {data.describe()}). Choose another --out, with --init {self.path} to keep its weights"
            )
        for key, value in info.to_json().items():
            if (stored := record["inputs"].get(key, value)) != value:
                raise UsageError(f"{self.path} was trained with another {key}: {stored}, now {value}")

    def write_settings(
        self, settings: Settings, data: TrainingData, info: DatasetInfo, hardware: dict[str, str]
    ) -> None:
        """Write `run.json` and `settings.toml`, which must precede the run's other files."""
        template = f"# allaprima settings, format {FORMAT}\n"
        if self.get_last_saved_step() and self.settings.exists():
            template = self.settings.read_text("utf-8-sig")
        record = {"format": FORMAT, "settings": settings.dump_fixed(), "fingerprint": data.fingerprint}
        record |= {"data": data.describe(), "inputs": info.to_json(), "hardware": hardware}
        record["data_rules"] = data.rules_version
        write_atomic(self.record, json.dumps(record, indent=2).encode())
        write_atomic(self.settings, to_toml(settings, template).encode())
        for directory in (self.checkpoints, self.samples):
            directory.mkdir(exist_ok=True)

    def remove_unsaved_outputs(self) -> None:
        """Delete incomplete files, and the log records and sample grids of steps after the last checkpoint."""
        saved_step = self.get_last_saved_step()
        truncate_log(self.log, saved_step)
        for directory in (self.path, self.checkpoints, self.samples):
            remove_partial_files(directory)
        for step in _list_steps(self.samples, ".png"):
            if step > saved_step:
                self.get_sample_path(step).unlink()
        if not saved_step:
            self.best.unlink(missing_ok=True)

    def create_demo_directory(self) -> Path:
        """Return the directory for the demo's images. Raise `UsageError` if it contains a user's files."""
        marker = self.demo_data / ".allaprima"
        if any(self.demo_data.glob("*")) and not (marker.exists() or self.record.exists()):
            raise UsageError(f"{self.path} contains {self.demo_data.name} but no run to resume; choose another --out")
        self.demo_data.mkdir(exist_ok=True)
        marker.touch()
        return self.demo_data

    def prune_checkpoints(self, keep: int) -> None:
        for step in _list_steps(self.checkpoints, ".safetensors")[:-keep]:
            self.get_checkpoint_path(step).unlink()

    def _check_settings(self, settings: Settings) -> None:
        if not self.record.exists():
            outputs = (self.settings, self.log, self.model, self.best, self.checkpoints, self.samples)
            if existing := [path.name for path in (*outputs, self.path / "report.html") if path.exists()]:
                raise UsageError(f"{self.path} contains {existing[0]} but no run to resume; choose another --out")
            return
        record = read_run_record(self.path)
        if self.get_last_saved_step():
            old, new = validate_settings(record["settings"]).dump_fixed(), settings.dump_fixed()
            rates = settings.list_learning_rates()
            keys = ["model"] if old["model"] != new["model"] else [key for key in new if key not in rates]
            if changes := [f"{key} was {old[key]}, now {new[key]}" for key in keys if old[key] != new[key]]:
                raise UsageError(
                    f"{self.path} was trained with other settings: {'; '.join(changes)}. "
                    f"Resume it with only --out {self.path}, or choose another --out"
                )
        elif self.model.exists():
            raise UsageError(
                f"{self.path} has a trained model but no checkpoint to resume from. "
                f"Choose another --out, with --init {self.path} to keep its weights"
            )


def to_toml(settings: Settings, template: str = "") -> str:
    """Return `settings` as TOML, with the comments and key order of the document `template`."""
    values, document = settings.model_dump(mode="json", exclude_none=True), tomlkit.parse(template)
    for key in set(document) - set(values):
        del document[key]
    document.update({key: value for key, value in values.items() if document.get(key) != value})
    return tomlkit.dumps(document)


def _list_steps(directory: Path, suffix: str) -> list[int]:
    """Return the sorted steps of the files named `NNNNNNN{suffix}`. Other files belong to the user."""
    stems = (path.stem for path in directory.glob(f"*{suffix}"))
    return sorted(int(stem) for stem in stems if stem.isdecimal() and stem == f"{int(stem):07d}")
