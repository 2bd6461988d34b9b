"""The settings of the models that can train against a projected discriminator, as the preset `fast` does."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from allaprima.engine.settings.base import Settings

FAST = {
    "backbone": "resnet18",
    "size": 256,
    "batch": 4,
    "steps": 20_000,
    "diff_augment": True,
    "sample_every": 500,
    "evaluate_every": 1000,
}


class ProjectedSettings(Settings):
    # The settings that apply only without a backbone, and only with one. Elsewhere they must keep their defaults.
    PAPER_ONLY: ClassVar[frozenset[str]] = frozenset()
    PROJECTED_ONLY: ClassVar[frozenset[str]] = frozenset({"head_learning_rate", "moment_weight", "structure_weight"})

    backbone: Literal["none", "resnet18"] = Field(
        "none", description="frozen network under the discriminator; none trains as the paper does"
    )
    head_learning_rate: float = Field(2e-3, gt=0, description="with a backbone, the discriminator's learning rate")
    moment_weight: float = Field(40.0, ge=0, description="with a backbone, weight of matching the reference's colors")
    structure_weight: float = Field(2.5, ge=0, description="with a backbone, weight of keeping the source's edges")

    @classmethod
    def get_implied_settings(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"backbone": "none"} | {name: cls.model_fields[name].default for name in cls.PROJECTED_ONLY}

    @classmethod
    def get_inherited_settings(cls, source: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """After a run with a backbone, return the preset `fast` with that run's values of the method's settings."""
        if "none" in (source.get("backbone", "none"), given.get("backbone")):
            return {}
        preset = cls.PRESETS.get("fast", FAST)
        return preset | {key: source[key] for key in (preset.keys() | cls.PROJECTED_ONLY) & source.keys()}

    def list_unused_settings(self) -> frozenset[str]:
        return self._list_settings_of_other_method()

    def _list_settings_of_other_method(self) -> frozenset[str]:
        return self.PROJECTED_ONLY if self.backbone == "none" else self.PAPER_ONLY

    @model_validator(mode="after")
    def _reject_unused_settings(self) -> Self:
        unused = self._list_settings_of_other_method()
        if changed := sorted(name for name in unused if getattr(self, name) != type(self).model_fields[name].default):
            raise ValueError(f"{', '.join(changed)} would have no effect with backbone = {self.backbone!r}")
        return self
