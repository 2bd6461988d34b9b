"""Settings and presets of StarGAN v2, with and without the content bottleneck."""

from typing import Any, ClassVar

from pydantic import Field

from allaprima.engine.settings.projected import FAST, ProjectedSettings

_DEMO = {
    "size": 32,
    "width": 1 / 16,
    "steps": 600,
    "save_every": 200,
    "sample_every": 100,
    "learning_rate": 1e-3,
    "mapping_learning_rate": 1e-5,
    "cycle_weight": 10.0,
    "reconstruction_weight": 10.0,
}
_FAST = FAST | {"learning_rate": 2.5e-4, "reconstruction_weight": 10.0}


class StarganSettings(ProjectedSettings):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        # The paper trains its three data sets with the same settings.
        "afhq": {"size": 128},
        "cub47": {"size": 128},
        "edges2shoes": {"size": 128},
        "afhq-256": {"size": 256},
        "afhq-512": {"size": 512},
        "eq8": {"size": 128, "style_weight": 0.0, "diversity_weight": 0.0, "r1_weight": 0.0},
        "fast": _FAST,
        "demo": _DEMO,
    }
    PAPER_ONLY: ClassVar[frozenset[str]] = frozenset(
        {"mapping_learning_rate", "weight_decay", "r1_weight", "style_weight", "cycle_weight"}
        | {"diversity_weight", "diversity_steps"}
    )

    learning_rate: float = Field(1e-4, gt=0, description="Adam's learning rate")
    mapping_learning_rate: float = Field(1e-6, gt=0, description="learning rate of the mapping network")
    weight_decay: float = Field(1e-4, ge=0, description="Adam's coupled weight decay")
    r1_weight: float = Field(1.0, ge=0, description="weight of the gradient penalty on real images")
    style_weight: float = Field(1.0, ge=0, description="weight of style reconstruction")
    cycle_weight: float = Field(1.0, ge=0, description="weight of cycle reconstruction")
    diversity_weight: float = Field(2.0, ge=0, description="initial weight of the diversity term")
    diversity_steps: int = Field(100_000, ge=1, description="steps over which that weight decays to zero")
    reconstruction_weight: float = Field(0.0, ge=0, description="weight of self-reconstruction, which aids short runs")

    def list_unused_settings(self) -> frozenset[str]:
        unused = super().list_unused_settings()
        return unused if self.diversity_weight else unused | {"diversity_steps"}


class BottleneckSettings(StarganSettings):
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = StarganSettings.PRESETS | {
        name: StarganSettings.PRESETS[name] | {"penalty_weight": 8e-5} for name in ("fast", "demo")
    }

    noise: float = Field(1.0, ge=0, description="standard deviation of the noise on the content code")
    penalty_weight: float = Field(8e-4, ge=0, description="weight of the content code's squared norm, per image")
