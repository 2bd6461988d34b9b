"""StarGAN v2, with and without the content bottleneck."""

from dataclasses import replace

from allaprima.engine.metrics import DOMAIN_METRICS
from allaprima.engine.recipes.stargan.settings import BottleneckSettings, StarganSettings
from allaprima.engine.registry import ModelSpec

SPEC = ModelSpec(
    StarganSettings,
    recipe=f"{__name__}.recipe:StarganRecipe",
    translator=f"{__name__}.translator:StarganTranslator",
    evaluator="allaprima.engine.metrics.domains:DomainEvaluator",
    metrics=DOMAIN_METRICS,
    importer=f"{__name__}.checkpoint:import_checkpoint",
)
BOTTLENECK_SPEC = replace(SPEC, settings_class=BottleneckSettings, importer=None)
