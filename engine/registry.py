"""Maps model names to their `ModelSpec`. Loading a spec must not import torch, because `--help` loads all of them."""

import warnings
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from allaprima.engine.errors import UsageError

if TYPE_CHECKING:
    from allaprima.engine.settings import Settings
    from allaprima.engine.training.recipe import Recipe

DEFAULT_MODEL = "bottleneck"
BUILTIN_MODELS = {
    "bottleneck": "allaprima.engine.recipes.stargan:BOTTLENECK_SPEC",
    "stargan2": "allaprima.engine.recipes.stargan:SPEC",
    "munit": "allaprima.engine.recipes.munit:SPEC",
    "cfft": "allaprima.engine.recipes.cfft:SPEC",
}


@dataclass(frozen=True)
class ModelSpec:
    """Everything that differs between models. The strings have the form `module:name`, and are imported on use."""

    settings_class: "type[Settings]"
    recipe: str  # a subclass of `training.recipe.Recipe`
    translator: str  # a subclass of `inference.Translator`
    evaluator: str  # a subclass of `metrics.evaluator.Evaluator`
    metrics: tuple[str, ...]  # the names that the evaluator accepts
    importer: str | None = None  # (checkpoint, domains[, size]) → (StoredModel, discriminator weights)

    @property
    def recipe_class(self) -> "type[Recipe]":
        return resolve_name(self.recipe)


@cache
def _discover_models() -> dict[str, str]:
    plugins = {entry.name: entry.value for entry in entry_points(group="allaprima.models")}
    return BUILTIN_MODELS | {name: target for name, target in plugins.items() if name not in BUILTIN_MODELS}


def get_model_spec(name: str) -> ModelSpec:
    """Return the spec of a built-in model, or of an entry point in the group `allaprima.models`."""
    if not (target := BUILTIN_MODELS.get(name) or _discover_models().get(name)):
        raise UsageError(f"unknown model {name!r}; choose from {', '.join(_discover_models())}")
    try:
        return resolve_name(target)
    except Exception as error:  # importing a third-party module can raise anything
        raise UsageError(f"failed to load the model {name!r} from {target}: {error}") from error


def list_model_specs() -> dict[str, ModelSpec]:
    """Return all specs by name. A broken entry point causes a warning, so that the other models stay usable."""
    specs = {}
    for name in _discover_models():
        try:
            specs[name] = get_model_spec(name)
        except UsageError as error:
            warnings.warn(str(error), stacklevel=2)
    return specs
