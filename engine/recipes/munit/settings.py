"""Settings and presets of MUNIT."""

import unicodedata
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, field_validator

from allaprima.engine.settings.base import Settings, Width

# The official configuration sets these independently of `dim`. With their defaults, `width` determines the networks.
_LAYER_SIZES = frozenset({"style_dim", "mlp_dim", "discriminator_width"})


class MunitSettings(Settings):
    MIN_SIZE: ClassVar[int] = 64  # the discriminator's last scale reduces this size to one pixel
    ARCHITECTURE: ClassVar[frozenset[str]] = Settings.ARCHITECTURE | _LAYER_SIZES
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "edges2shoes": {"size": 256, "steps": 1_000_000},
        "afhq": {"size": 128},
        "demo": {
            "size": 64,
            "width": 1 / 4,
            "steps": 1400,
            "save_every": 200,
            "sample_every": 100,
            "learning_rate": 2e-4,
        },
    }

    size: int = Field(256, description=Settings.model_fields["size"].description)
    width: Width = Field(1.0, ge=1 / 64, le=4, description="multiplier of every channel count, from 1/64 to 4")
    batch: int = Field(1, ge=1, le=65536, description=Settings.model_fields["batch"].description)
    domains: tuple[str, ...] = Field((), description="the two domains to train on, if the data has more")
    style_dim: int = Field(8, ge=1, le=4096, description="length of the style code")
    mlp_dim: int | None = Field(None, ge=1, le=4096, description="hidden size of the style MLP; by default 256 × width")
    discriminator_width: Width | None = Field(None, ge=1 / 64, le=4, description="replaces width in the discriminators")
    learning_rate: float = Field(1e-4, gt=0, description="Adam's learning rate")
    halve_every: int = Field(100_000, ge=1, description="steps after which the learning rate is halved")
    weight_decay: float = Field(1e-4, ge=0, description="Adam's coupled weight decay")
    reconstruction_weight: float = Field(10.0, ge=0, description="weight of self-reconstruction")
    style_weight: float = Field(1.0, ge=0, description="weight of style reconstruction")
    content_weight: float = Field(1.0, ge=0, description="weight of the content code's reconstruction")
    noise: float = Field(0.0, ge=0, description="standard deviation of the noise on the content code")
    penalty_weight: float = Field(0.0, ge=0, description="weight of the content code's squared norm, per image")

    @classmethod
    def get_implied_settings(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().get_implied_settings(stored) | {"style_dim": 8, "mlp_dim": None, "discriminator_width": None}

    @field_validator("domains")
    @classmethod
    def _validate_domains(cls, domains: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(sorted({unicodedata.normalize("NFC", name) for name in domains}))
        if domains and not len(names) == len(domains) == 2:
            raise ValueError("must be two different names")
        return names
