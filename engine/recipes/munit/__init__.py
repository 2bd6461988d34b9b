"""MUNIT, with an optional content bottleneck."""

from allaprima.engine.metrics import DOMAIN_METRICS
from allaprima.engine.recipes.munit.settings import MunitSettings
from allaprima.engine.registry import ModelSpec

SPEC = ModelSpec(
    MunitSettings,
    recipe=f"{__name__}.recipe:MunitRecipe",
    translator=f"{__name__}.translator:MunitTranslator",
    evaluator=f"{__name__}.evaluator:MunitEvaluator",
    metrics=DOMAIN_METRICS,
    importer=f"{__name__}.checkpoint:import_checkpoint",
)
