"""The command line of `allaprima train`, generated from the settings classes."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from allaprima.engine.errors import UsageError
from allaprima.engine.registry import list_model_specs
from allaprima.engine.settings import Settings, create_unknown_setting_error, resolve_settings


def parse_settings(arguments: Sequence[str] | None = None) -> Settings:
    parser = argparse.ArgumentParser(
        prog="allaprima train",
        usage="%(prog)s [--model NAME] [--data DIR] [--out RUN] [--preset NAME] [--config FILE] [settings]",
        description="Train a model, or resume the run in --out. Precedence: flags, file, preset, stored settings.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    classes = {model: spec.settings_class for model, spec in list_model_specs().items()}
    presets = "; ".join(f"{model}: {', '.join(cls.PRESETS)}" for model, cls in classes.items())
    parser.add_argument("--preset", metavar="NAME", help=presets)
    parser.add_argument("--config", metavar="FILE", type=Path, help="TOML file of settings")

    flags = {name: "--" + name.replace("_", "-") for cls in classes.values() for name in cls.model_fields}
    groups: dict[str, Any] = {}
    for name, flag in flags.items():
        fields = {model: cls.model_fields[name] for model, cls in classes.items() if name in cls.model_fields}
        title = "every model" if len(fields) == len(classes) else " and ".join(fields)
        if title not in groups:
            groups[title] = parser.add_argument_group(f"settings of {title}")
        options = {"choices": list(classes)} if name == "model" else {}
        groups[title].add_argument(flag, **_get_argument_options(fields, **options))

    known, unknown = parser.parse_known_args(arguments)
    if unknown and unknown[0].startswith("-"):
        raise create_unknown_setting_error(unknown[0].partition("=")[0], [*flags.values(), "--preset", "--config"])
    if unknown:
        raise UsageError(f"unexpected argument {unknown[0]!r}; pass an image directory with --data")
    return resolve_settings(**vars(known))


def _get_argument_options(fields: dict[str, FieldInfo], choices: Sequence[str] = ()) -> dict[str, Any]:
    """Return keywords for `add_argument`. Values stay strings, so that one validator checks flags and files."""
    field = next(iter(fields.values()))
    defaults = {model: str(each.default) for model, each in fields.items() if each.default not in (None, ())}
    is_shared = len(set(defaults.values())) == 1
    default = min(defaults.values()) if is_shared else ", ".join(map(" ".join, defaults.items()))
    options = {"help": f"{field.description}{f' (default: {default})' if default else ''}".replace("%", "%%")}
    if field.annotation is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    if get_origin(field.annotation) is tuple:
        return options | {"metavar": "X", "nargs": "+", "action": "extend"}
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else choices
    return options | {"metavar": "|".join(map(str, choices)) or "X"}
