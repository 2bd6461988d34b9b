"""Typed settings, and their resolution from flags, files, presets and stored runs. Nothing here imports torch."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from allaprima.engine.errors import UsageError
from allaprima.engine.registry import DEFAULT_MODEL, get_model_spec, list_model_specs
from allaprima.engine.settings.base import Settings
from allaprima.engine.settings.stored import RUN_FILE, SETTINGS_FILE, read_model_header, read_run_record, read_toml

__all__ = ["Settings", "resolve_settings", "validate_metrics", "validate_settings"]


def resolve_settings(config: str | Path | None = None, **flags: Any) -> Settings:
    """Merge these sources, each overriding the next: `flags`, the file `config`, the architecture of the run in `init`,
    the preset, the run in `out`, and the defaults, which are the preset `demo` if no source names data. A new run
    without a preset takes the training method of the run in `init`.

    The result's `model_fields_set` has the keys of `flags` and `config`.
    """
    given = (_read_config(Path(config).expanduser()) if config else {}) | flags
    preset = given.pop("preset", None)
    out = _get_path(given, "out") or _get_default_out(_get_architecture(_read_init_settings(given)) | given)
    has_checkpoint = any(out.glob("checkpoints/*.safetensors"))
    source = {} if has_checkpoint else _read_init_settings(given)
    stored = _read_run_defaults(out, given) | _get_architecture(source)

    model = str((stored | given).get("model", DEFAULT_MODEL))
    settings_class = get_model_spec(model).settings_class
    presets, has_data = settings_class.PRESETS, (stored | given).get("data") is not None
    if preset is not None and str(preset) not in presets:
        raise UsageError(f"unknown preset {preset!r} for {model}; choose from {', '.join(presets)}")
    if not has_data and (preset not in (None, "demo") or "demo" not in presets):
        raise UsageError(f"{f'the preset {preset!r}' if preset else model} needs images: pass --data DIR")
    if stored.get("model") != model:
        stored = {key: value for key, value in stored.items() if key in Settings.model_fields}
    # A preset resets neither the schedule (`steps`, …) of an existing run nor an architecture that came from `init`.
    kept_keys = settings_class.MUTABLE_ON_RESUME.union(settings_class.ARCHITECTURE if given.get("init") else ())
    if has_checkpoint:  # before a checkpoint, another preset restarts the run
        kept_keys |= settings_class.list_learning_rates()
    kept = {key: value for key, value in stored.items() if key in kept_keys}
    defaults = {} if has_data else presets["demo"]
    if has_data and preset is None:
        defaults = settings_class.get_inherited_settings(source, given)
    values = defaults | stored | presets.get(preset, {}) | kept | given
    settings = validate_settings(values | {"model": model, "out": out})
    if settings.metric not in (stored.get("metric"), settings_class.model_fields["metric"].default):
        validate_metrics(model, [settings.metric])
    return settings_class.model_construct(set(given), **dict(settings))


def validate_settings(values: Mapping[str, Any]) -> Settings:
    """Return the settings of `values["model"]`, or raise a `UsageError` that names each invalid key."""
    settings_class = get_model_spec(values["model"]).settings_class
    for key in values:
        if key not in settings_class.model_fields:
            if owners := [name for name, spec in list_model_specs().items() if key in spec.settings_class.model_fields]:
                raise UsageError(f"{key} is a setting of {' and '.join(owners)}, not of {values['model']}")
            raise create_unknown_setting_error(key, [*settings_class.model_fields, "preset"])
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        messages = (
            (f"{item['loc'][0]} = {item['input']!r}: " if item["loc"] else "")
            + item["msg"].removeprefix("Value error, ")
            for item in error.errors()
        )
        raise UsageError("; ".join(messages)) from None


def validate_metrics(model: str, metrics: Sequence[str] | None) -> Sequence[str]:
    """Return `metrics`, or all metrics of `model` if there are none. Raise `UsageError` for an unknown one."""
    choices = get_model_spec(model).metrics
    if unknown := [metric for metric in metrics or () if metric not in choices]:
        raise UsageError(f"unknown metric {unknown[0]!r} for {model}; choose from {', '.join(choices)}")
    return metrics or choices


def create_unknown_setting_error(name: str, known_names: Iterable[str]) -> UsageError:
    nearest = difflib.get_close_matches(name.lower(), list(known_names), n=1, cutoff=0)[0]
    return UsageError(f"unknown setting {name!r}; the nearest is {nearest!r}")


def _get_path(values: Mapping[str, Any], key: str) -> Path | None:
    return getattr(validate_settings({"model": DEFAULT_MODEL, key: values.get(key)}), key)


def _get_default_out(values: Mapping[str, Any]) -> Path:
    model, data = values.get("model", DEFAULT_MODEL), _get_path(values, "data")
    return Path("runs", f"{data.name}-{model}" if data else f"demo-{model}".removesuffix(f"-{DEFAULT_MODEL}"))


def _read_config(path: Path) -> dict[str, Any]:
    """Return the settings in a file. A run's own file refers to the directory that contains it, even in a copy."""
    if path.name == SETTINGS_FILE and (path.parent / RUN_FILE).exists():
        return read_run_record(path.parent)["settings"] | read_toml(path) | {"out": path.parent}
    return read_toml(path)


def _read_run_defaults(out: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored settings of the run in `out`, or nothing if there is no run or `given` restarts it."""
    checkpoint_count = len(list(out.glob("checkpoints/*.safetensors")))
    if not (out / RUN_FILE).exists() or (not checkpoint_count and "data" in given):
        return {}
    if (out / SETTINGS_FILE).exists():
        return _read_config(out / SETTINGS_FILE)
    if "data" not in given and not (out / "demo-data").exists():
        raise UsageError(f"{out} has no {SETTINGS_FILE} to name its data; pass --data DIR")
    return read_run_record(out)["settings"] | {"keep": max(2, checkpoint_count)}


def _read_init_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the run in `init`. Training reports a missing one; a resume does not need it."""
    source = _get_path(given, "init")
    return read_model_header(source)[1]["settings"] if source and source.exists() else {}


def _get_architecture(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {key: stored[key] for key in get_model_spec(stored["model"]).settings_class.ARCHITECTURE} if stored else {}
