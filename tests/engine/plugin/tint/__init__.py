"""A minimal third-party model, which learns to add the reference's mean color to the source."""

from pydantic import Field

from allaprima.engine.registry import ModelSpec
from allaprima.engine.settings import Settings


class TintSettings(Settings):
    tint_beta1: float = Field(0.5, ge=0, lt=1, description="Adam's β₁")


SPEC = ModelSpec(
    TintSettings,
    recipe="tint.model:TintRecipe",
    translator="tint.model:TintTranslator",
    evaluator="tint.model:TintEvaluator",
    metrics=("color_error",),
)
