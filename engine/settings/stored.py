"""Reads the files that store settings: TOML files, `run.json` and the headers of tensor files."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import safetensors
from pydantic import BaseModel

from allaprima.engine.errors import UsageError
from allaprima.engine.registry import get_model_spec

FORMAT = 1
MODEL_FILE, RUN_FILE, SETTINGS_FILE = "model.safetensors", "run.json", "settings.toml"
MAX_TOML_BYTES = 2**20


class DatasetInfo(BaseModel, frozen=True, defer_build=True):
    """The properties of a data set that determine the networks, such as its domains. Each recipe has a subclass."""

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class RunRecord(TypedDict):
    """The contents of `run.json`."""

    format: int
    settings: dict[str, Any]  # `Settings.dump_fixed`
    fingerprint: str  # of the data set
    data: str  # its one-line description
    data_rules: NotRequired[int]  # `TrainingData.rules_version`
    inputs: dict[str, Any]  # `DatasetInfo.to_json`
    hardware: dict[str, str]


class FileHeader(TypedDict, total=False):
    """The metadata of a tensor file."""

    format: int
    kind: str
    step: int
    settings: dict[str, Any]  # this and `inputs`: of a model or a checkpoint
    inputs: dict[str, Any]  # `DatasetInfo.to_json`
    metric: str  # this, `estimator` and `score`: of the best model
    estimator: str | None  # from `results.ESTIMATORS`
    score: float
    loss_scales: dict[str, dict[str, Any]]  # this and `skipped`: of a checkpoint
    skipped: int
    protocol: str  # of cached features


def check_format(path: Path, header: Mapping[str, Any]) -> None:
    if header["format"] != FORMAT:
        raise UsageError(f"{path} has format {header['format']}, and this version reads {FORMAT}; upgrade allaprima")


def migrate_settings(stored: dict[str, Any]) -> dict[str, Any]:
    return get_model_spec(stored["model"]).settings_class.get_implied_settings(stored) | stored


def read_toml(path: Path) -> dict[str, Any]:
    """Return the table in a settings file, with hyphens in its keys replaced by underscores."""
    if path.stat().st_size > MAX_TOML_BYTES:
        raise UsageError(f"{path} is too large for a settings file (the limit is 1 MiB)")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{path} is not a TOML file in UTF-8: {error}") from None
    if duplicate := next((key for key in values if "-" in key and key.replace("-", "_") in values), None):
        raise UsageError(f"{path} sets {duplicate} twice, with a hyphen and with an underscore")
    return {key.replace("-", "_"): value for key, value in values.items()}


def read_run_record(directory: Path) -> RunRecord:
    """Return the contents of `directory/run.json`, with migrated settings."""
    path = directory / RUN_FILE
    try:
        record = json.loads(path.read_bytes())
        check_format(path, record)
        return record | {"settings": migrate_settings(record["settings"])}
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise UsageError(f"{path} is damaged, or was not written by allaprima") from None


def read_header(path: Path) -> FileHeader:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["allaprima"])
        check_format(path, header)
    except (KeyError, TypeError):
        raise UsageError(f"{path} was not written by allaprima") from None
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None
    return header


def get_run_directory(path: Path) -> Path:
    """Return the absolute path of the run directory that is `path`, or contains the model file or checkpoint `path`."""
    directory = path.absolute() if path.is_dir() else path.absolute().parent
    return directory.parent if directory.name == "checkpoints" and (directory.parent / RUN_FILE).exists() else directory


def read_model_header(path: Path) -> tuple[Path, FileHeader]:
    """Return the model file or checkpoint that `path` names, and its header with migrated settings."""
    file = path / MODEL_FILE if path.is_dir() else path
    if not file.is_file():
        raise UsageError(f"{path} is not a run: {f'it has no {MODEL_FILE}' if path.is_dir() else 'it does not exist'}")
    header = read_header(file)
    if header["kind"] not in ("model", "checkpoint"):
        raise UsageError(f"{file} is a {header['kind']}; pass its run directory or {MODEL_FILE}")
    if "settings" not in header:  # the checkpoints of version 0.1.0 depend on their run's record
        if not ((directory := get_run_directory(file.resolve())) / RUN_FILE).exists():
            raise UsageError(f"{file} is a checkpoint without settings; keep it in its run's checkpoints directory")
        record = read_run_record(directory)
        header |= {"settings": record["settings"], "inputs": record["inputs"]}
    return file, header | {"settings": migrate_settings(header["settings"])}
