"""Settings and presets of CFFT-GAN."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from allaprima.engine.extractors import EXTRACTOR_CLASSES, ExtractorName
from allaprima.engine.settings.base import AbsolutePath, Settings, to_absolute_path
from allaprima.engine.settings.projected import FAST, ProjectedSettings

_PAPER = {"learning_rate": 1e-4, "colour_weight": 0.0}  # the values that the paper states and the defaults change
_FAST = FAST | {
    "hiformer": ("4x1",),
    "learning_rate": 4e-4,
    "head_learning_rate": 1e-3,
    "structure_weight": 15.0,
    "moment_weight": 30.0,
}
_DEMO = {
    "size": 64,
    "width": 1 / 8,
    "steps": 300,
    "save_every": 100,
    "sample_every": 50,
    "vgg": "vgg16",
    "vgg_scale": (100.0,) * 5,
    "color_skip": False,
    "contextual_weight": 1.0,
    "learning_rate": 2e-3,
    "discriminator_learning_rate": 1e-3,
}


class CfftSettings(ProjectedSettings):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "deepfashion": _PAPER | {"requires": "poses"},
        "celeba-hq": _PAPER | {"requires": "face-edges"},
        "metfaces": _PAPER | {"requires": "sketches"},
        "ade20k": _PAPER | {"requires": "masks", "size": 256},
        "afhq": _PAPER | {"requires": "sketches"},
        "fast": _FAST,
        "demo": _DEMO,
    }
    # `colour_weight` and `conditional_discriminator` are missing here because `init` copies them from any run.
    PAPER_ONLY: ClassVar[frozenset[str]] = frozenset(
        {"real_share", "discriminator_learning_rate", "align_weight", "match_weight", "perceptual_weight"}
        | {"contextual_weight", "adversarial_weight", "vgg_scale", "discriminator_match_weight"}
    )
    PROJECTED_ONLY: ClassVar[frozenset[str]] = ProjectedSettings.PROJECTED_ONLY | {"pixel_weight", "feature_weight"}
    MIN_SIZE: ClassVar[int] = 64
    MUTABLE_ON_RESUME: ClassVar[frozenset[str]] = Settings.MUTABLE_ON_RESUME | {"masks", "conditions", "pairs", "vgg"}
    ARCHITECTURE: ClassVar[frozenset[str]] = Settings.ARCHITECTURE.union(
        {"fusion", "features", "hiformer", "colour_weight", "color_skip", "conditional_discriminator"}
    )

    batch: int = Field(4, ge=1, le=65536, description="global batch size, over all ranks")
    masks: AbsolutePath | None = Field(None, description="directory of class masks, matched to the photos by stem")
    conditions: tuple[AbsolutePath, ...] = Field(
        (), description="directories of poses, sketches or other images; each content after the first adds a stage"
    )
    requires: Literal["nothing", "masks", "poses", "sketches", "face-edges"] = Field(
        "nothing", description="the preset's content; any but masks is extracted unless --conditions is given"
    )
    extractors: tuple[ExtractorName, ...] = Field(
        (), description=f"content to extract from the photos, each a further stage: {', '.join(EXTRACTOR_CLASSES)}"
    )
    mask_ignore: int | str | None = Field(None, description="id or #rrggbb color of mask pixels that have no class")
    pairs: AbsolutePath | None = Field(None, description="file that lists other photos of each photo's subject")
    real_share: float = Field(0.0, ge=0, le=1, description="fraction of samples whose exemplar is an unrelated photo")
    vgg: str = Field("vgg19", min_length=1, description="the losses' network: vgg19, vgg16 or a file of weights")
    fusion: Literal["cfft", "no-hiformer", "correlation", "adain"] = Field("cfft", description="Table 4's variant")
    features: int = Field(64, description="side of the token grid, 64 or 32; at most a quarter of the image's")
    hiformer: tuple[str, ...] = Field(
        ("1x2", "4x2", "16x2", "64x2", "16x2", "4x2", "1x2", "1x1"),
        max_length=64,
        description="the Hiformer's stages, each as WINDOWSxLAYERS",
    )
    init_gain: float = Field(1.0, gt=0, description="Xavier gain of the convolutions' initial weights")
    learning_rate: float = Field(2e-4, gt=0, description="the generator's learning rate")
    discriminator_learning_rate: float = Field(4e-4, gt=0, description="the discriminator's learning rate")
    align_weight: float = Field(10.0, ge=0, description="weight of domain alignment")
    match_weight: float = Field(10.0, ge=0, description="weight of VGG feature matching")
    perceptual_weight: float = Field(0.001, ge=0, description="weight of the perceptual loss")
    contextual_weight: float = Field(10.0, ge=0, description="weight of the contextual loss")
    adversarial_weight: float = Field(10.0, ge=0, description="weight of both adversarial losses")
    colour_weight: float = Field(
        2000.0, ge=0, description="weight of matching the exemplar's mean color; helps short runs"
    )
    color_skip: bool = Field(True, description="add the exemplar's mean color to its feature and to the output")
    vgg_scale: tuple[PositiveFloat, ...] = Field(
        (3000.0, 2000.0, 500.0, 150.0, 15.0),
        min_length=5,
        max_length=5,
        description="mean activations to which the losses scale relu1_2, …, relu5_2",
    )
    conditional_discriminator: bool = Field(False, description="pass the content to the discriminator, as in CoCosNet")
    discriminator_match_weight: float = Field(
        0.0, ge=0, description="weight of matching the discriminator's features; CoCosNet's is 10"
    )
    pixel_weight: float = Field(30.0, ge=0, description="with a backbone, weight of the L1 distance to the photo")
    feature_weight: float = Field(10.0, ge=0, description="with a backbone, weight of matching the photo's features")

    @classmethod
    def get_implied_settings(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        content = super().get_implied_settings(stored) | {"extractors": (), "mask_ignore": None}
        return content | {"colour_weight": 0.0, "color_skip": False, "vgg_scale": (100.0,) * 5}

    def list_unused_settings(self) -> frozenset[str]:
        unused = super().list_unused_settings()
        if self.backbone != "none":
            unused |= {"colour_weight", "conditional_discriminator"}
        return unused if self.fusion == "cfft" else unused | {"hiformer"}

    @property
    def stages(self) -> tuple[tuple[int, int], ...]:
        """The (window count, layer count) of each Hiformer stage."""
        parts = (stage.partition("x") for stage in self.hiformer if self.fusion == "cfft")
        return tuple((int(windows), int(layers)) for windows, _, layers in parts)

    @property
    def active_extractors(self) -> tuple[str, ...]:
        """`extractors`, after the one that `requires` names unless `conditions` or `extractors` provide its content."""
        is_missing = self.requires in EXTRACTOR_CLASSES and not self.conditions and self.requires not in self.extractors
        return (self.requires, *self.extractors) if is_missing else self.extractors

    @field_validator("extractors")
    @classmethod
    def _validate_extractors(cls, extractors: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(extractors)) < len(extractors):
            raise ValueError("must not repeat a name")
        return extractors

    @field_validator("mask_ignore", mode="before")
    @classmethod
    def _parse_mask_ignore(cls, value: Any) -> int | str | None:
        if value is None or re.fullmatch(r"-?[0-9]{1,10}", str(value)):
            return value if value is None else int(value)
        if not re.fullmatch(r"#[0-9a-fA-F]{6}", str(value)):
            raise ValueError("must be a class id such as 255, or a color such as '#e0e0c0'")
        return value.lower()

    @field_validator("vgg", mode="before")
    @classmethod
    def _resolve_vgg_path(cls, vgg: Any) -> Any:
        is_file = isinstance(vgg, str | Path) and vgg not in ("vgg19", "vgg16", "")
        return str(to_absolute_path(Path(vgg))) if is_file else vgg

    @field_validator("features")
    @classmethod
    def _validate_features(cls, features: int) -> int:
        if features not in (32, 64):
            raise ValueError("must be 64 or 32")
        return features

    @field_validator("hiformer")
    @classmethod
    def _validate_stages(cls, stages: tuple[str, ...]) -> tuple[str, ...]:
        for stage in stages:
            if not re.fullmatch(r"(1|4|16|64|256|1024)x[1-9][0-9]?", stage):
                raise ValueError(f"{stage!r} is not WINDOWSxLAYERS, with 1, 4, 16, … 1024 windows and 1 to 99 layers")
        return stages

    @model_validator(mode="after")
    def _validate_window_counts(self) -> Self:
        token_count = min(self.features, self.size // 4) ** 2
        for windows, _ in self.stages:
            if windows > token_count:
                raise ValueError(f"hiformer has a stage of {windows} windows, but this size gives {token_count} tokens")
        return self
