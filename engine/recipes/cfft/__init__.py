"""CFFT-GAN."""

from allaprima.engine.metrics import DISTANCES
from allaprima.engine.recipes.cfft.settings import CfftSettings
from allaprima.engine.registry import ModelSpec

SPEC = ModelSpec(
    CfftSettings,
    recipe=f"{__name__}.recipe:CfftRecipe",
    translator=f"{__name__}.translator:ExemplarTranslator",
    evaluator=f"{__name__}.evaluator:ExemplarEvaluator",
    metrics=(*DISTANCES, "swd", "lpips", "semantic", "style", "leakage", "translation_score"),
)
