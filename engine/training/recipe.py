"""The interface between a model and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from allaprima.engine.data import Batch, TrainingData
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import Settings
from allaprima.engine.settings.stored import DatasetInfo
from allaprima.engine.storage.grids import SampleGrid
from allaprima.engine.training.optimizers import AdamConfig

LossTerms = dict[str, Tensor]


def sum_terms(terms: LossTerms) -> tuple[Tensor, LossTerms]:
    """Return the result of `Update.compute_loss` for weighted `terms`."""
    return torch.stack(list(terms.values())).sum(), {name: term.detach() for name, term in terms.items()}


class StepCache(dict[str, Any]):
    """Per-micro-batch cache of tensors shared by one step's updates. Entries keep autograd graphs only if
    `keep_graphs` is true; otherwise later updates recompute them, so that memory scales with the micro-batch."""

    def __init__(self, keep_graphs: bool) -> None:
        self.keep_graphs = keep_graphs


class Update(NamedTuple):
    """One gradient update. `compute_loss` runs under autocast, and returns the total and the logged terms as means."""

    name: str
    optimizers: tuple[str, ...]  # keys of `Recipe.optimizers`
    compute_loss: Callable[[Batch, StepCache], tuple[Tensor, LossTerms]]


class NoiseSpec(NamedTuple):
    """A random tensor that is added to the batch, with `shape` per sample, from N(0, 1) or else U[0, 1)."""

    shape: tuple[int, ...]
    uniform: bool = False


class Recipe[SettingsT: Settings, InfoT: DatasetInfo, ModelT: nn.Module](ABC):
    """A model's networks, optimizers and ordered updates. A subclass's constructor sets these attributes. It runs
    with the global generator seeded, and must pass each network through `runtime.move_to_device`."""

    INFO_CLASS: type[InfoT]
    OPERATORS: ClassVar[frozenset[str] | None] = None  # the operators to self-check on a GPU; None for all
    model: ModelT  # the networks that inference needs; the trainer keeps their EMA
    discriminators: Mapping[str, nn.Module]  # the other trained networks, by their prefix in a checkpoint
    optimizers: Mapping[str, AdamConfig]
    updates: Sequence[Update]
    noise_specs: Mapping[str, NoiseSpec] = {}
    constants: Mapping[str, Tensor] = {}  # computed when a run starts, and then restored from its checkpoints

    def __init__(self, settings: SettingsT, dataset_info: InfoT, runtime: Runtime) -> None:
        self.settings, self.dataset_info, self.runtime = settings, dataset_info, runtime

    @classmethod
    def select_class(cls, settings: SettingsT) -> "type[Recipe[SettingsT, InfoT, ModelT]]":
        """Return the class that trains with `settings`, for a model with several ways to train one network."""
        return cls

    @staticmethod
    def write_demo(settings: SettingsT, directory: Path) -> None:
        """Write the demo's images. Required only if the settings have a preset named `demo`."""
        raise NotImplementedError

    @staticmethod
    @abstractmethod
    def scan_dataset(settings: SettingsT, directory: Path) -> tuple[TrainingData, InfoT]:
        """Return the data set in `directory`, and the description of it that is stored with the model."""

    @staticmethod
    @abstractmethod
    def build_network(settings: SettingsT, dataset_info: InfoT) -> ModelT:
        """Return the inference network, which loads the result of `export_weights`. Called on the meta device."""

    @abstractmethod
    def generate_samples(self, ema_model: ModelT, preview: Batch) -> SampleGrid:
        """Translate every source in `preview` with every reference. Called without gradients, under autocast."""

    def update_schedules(self, step: int) -> Hashable:
        """Write step-dependent values into tensors, and return a key that changes when the control flow changes.
        On a GPU, `begin_step` and the losses are captured once for each key, and then replayed without Python."""
        return None

    def get_learning_rate_scale(self, step: int) -> float:
        """Return the factor on every optimizer's learning rate at `step`, which counts from 1."""
        return 1.0

    def begin_step(self) -> None:  # noqa: B027
        """Update any state that the losses read. Called before each step's first update, outside autocast."""

    @staticmethod
    def export_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert a state dict of `model` to one of the inference network."""
        return dict(weights)

    def adapt_pretrained_weights(self, weights: dict[str, Tensor], source_info: InfoT) -> dict[str, Tensor]:
        """Adapt the weights of a run on `source_info`. The trainer loads the results whose name and shape match."""
        return weights

    def resize_pretrained_weights(self, weights: dict[str, Tensor], source_size: int) -> dict[str, Tensor] | None:
        """Return the weights of a run at `source_size` under the names of the layers that have the same role at this
        run's size, for `adapt_pretrained_weights`. None means that the model cannot be initialized across sizes."""
        return None

    def get_networks(self) -> nn.ModuleDict:
        """Return all trained networks, under their names in a checkpoint."""
        return nn.ModuleDict({"model": self.model, **self.discriminators})
