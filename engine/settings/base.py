"""The settings that every model has. Each field is a key of a settings file and a flag of `allaprima train`."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from allaprima.engine.registry import DEFAULT_MODEL


def _parse_fraction(value: Any) -> Any:
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except (ValueError, ZeroDivisionError):
        raise ValueError("must be a number such as 0.25 or 1/4") from None


def to_absolute_path(path: Path) -> Path:
    path = path.expanduser().absolute()
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise ValueError(f"the path {str(path)!r} is not UTF-8, which settings.toml needs; rename it") from None
    return path


AbsolutePath = Annotated[Path, AfterValidator(to_absolute_path)]
Width = Annotated[float, BeforeValidator(_parse_fraction)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {}
    MIN_SIZE: ClassVar[int] = 32
    # Input paths may change because resuming compares the files' contents instead.
    MUTABLE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"data", "out", "init", "steps", "micro_batch", "save_every", "keep", "sample_every", "evaluate_every"}
        | {"device", "loader", "precision", "compile", "optimizer", "deterministic", "metric", "cuda_graphs"}
    )
    # The settings that `init` copies from its source run, because the weights depend on them.
    ARCHITECTURE: ClassVar[frozenset[str]] = frozenset({"model", "size", "width"})

    model: str = Field(DEFAULT_MODEL, description="the model to train")
    data: AbsolutePath | None = Field(None, description="image directory; without it, the demo runs")
    out: AbsolutePath | None = Field(None, description="run directory; runs/demo, or runs/<data>-<model>, if not given")
    init: AbsolutePath | None = Field(None, description="start from the weights of this run")
    size: int = Field(512, description="image size, a power of two up to 1024")
    width: Width = Field(1.0, ge=1 / 16, le=1, description="multiplier of every channel count, from 1/16 to 1")
    batch: int = Field(8, ge=1, le=65536, description="global batch size, over all ranks")
    micro_batch: int | None = Field(None, ge=1, description="images per forward pass on each rank")
    steps: int = Field(100_000, ge=1, lt=2**63, description="the last step")
    seed: int = Field(0, ge=0, lt=2**63, description="seed of the initial weights, the data order and the noise")
    diff_augment: bool = Field(False, description="augment the discriminator's inputs, for small data sets")
    save_every: int = Field(1000, ge=1, description="steps between checkpoints")
    keep: int = Field(2, ge=1, description="checkpoints to keep")
    sample_every: int = Field(1000, ge=1, description="steps between sample grids")
    evaluate_every: int = Field(0, ge=0, description="steps between evaluations that keep the best model; 0 for none")
    metric: str = Field("translation_score", description="the metric of those evaluations")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N")
    loader: Literal["auto", "dali", "pillow"] = Field("auto", description="image decoder")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field("auto", description="compute precision")
    compile: Literal["auto", "on", "off"] = Field(
        "auto", description="torch.compile; auto skips it on short runs. A GPU's Triton kernels compile with any value"
    )
    cuda_graphs: bool = Field(True, description="on a GPU, replay each update's passes as a CUDA graph")
    optimizer: Literal["torch", "apex"] = Field(
        "torch", description="fused Adam: torch is allaprima's FusedAdam, and apex is NVIDIA's"
    )
    deterministic: bool = Field(False, description="use deterministic GPU algorithms, which are slower")

    @field_validator("size")
    @classmethod
    def _validate_size(cls, size: int) -> int:
        if not cls.MIN_SIZE <= size <= 1024 or size & (size - 1):
            raise ValueError(f"must be a power of two from {cls.MIN_SIZE} to 1024")
        return size

    @field_validator("compile", mode="before")
    @classmethod
    def _parse_boolean(cls, value: Any) -> Any:
        return ("on" if value else "off") if isinstance(value, bool) else value

    @classmethod
    def get_implied_settings(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The migration of stored runs. For each fixed setting that a run with the settings `stored` may lack, return
        the value that reproduces that run, because the default may differ from it or change later."""
        return {}

    @classmethod
    def get_inherited_settings(cls, source: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that keep the training method of the run in `init`, whose settings are `source`.

        `source` is empty without `init`, and `given` are the new run's explicit settings.
        """
        return {}

    def list_unused_settings(self) -> frozenset[str]:
        """Return the names of the fixed settings that have no effect with the values of the others."""
        return frozenset()

    @classmethod
    def list_learning_rates(cls) -> frozenset[str]:
        """Return the names of the learning rates. They are stored with the fixed settings, but may change on resume."""
        return frozenset(name for name in cls.model_fields if name.endswith("learning_rate"))

    def dump_fixed(self) -> dict[str, Any]:
        """Return the settings that a resumed run must keep, and the learning rates. They contain no local path."""
        return self.model_dump(mode="json", exclude=set(self.MUTABLE_ON_RESUME))
