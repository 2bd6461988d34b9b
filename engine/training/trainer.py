"""One training step of any recipe: gradient accumulation, all-reduce, loss scaling, Adam and the EMA."""

import copy
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from allaprima.engine.data import Batch
from allaprima.engine.registry import get_model_spec
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.runtime.distributed import DistributedContext
from allaprima.engine.runtime.graphs import CudaGraphRunner
from allaprima.engine.settings import Settings
from allaprima.engine.settings.stored import DatasetInfo, FileHeader
from allaprima.engine.storage.files import select_by_prefix
from allaprima.engine.storage.model import StoredModel
from allaprima.engine.training.gradients import DistributedGradientAccumulator, GradientAccumulator
from allaprima.engine.training.optimizers import (
    create_adam,
    get_adam_state,
    get_moments,
    get_step_counters,
    set_adam_state,
    set_learning_rate,
    step_optimizer,
)
from allaprima.engine.training.recipe import LossTerms, StepCache, Update
from allaprima.kernels import precompile

EMA_DECAY = 0.999


class Trainer:
    """Owns all mutable training state. `step` never synchronizes with the device."""

    def __init__(
        self, settings: Settings, info: DatasetInfo | dict, runtime: Runtime, context: DistributedContext | None = None
    ) -> None:
        self.settings, self.runtime, self.context = settings, runtime, context or DistributedContext()
        recipe_class = get_model_spec(settings.model).recipe_class.select_class(settings)
        self.dataset_info = recipe_class.INFO_CLASS.model_validate(info)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.recipe = recipe = recipe_class(settings, self.dataset_info, runtime)
        self.networks = recipe.get_networks()
        self.ema_model = copy.deepcopy(recipe.model).eval().requires_grad_(False)
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in self.networks.named_parameters()}
        self.optimizers = {name: create_adam(config, settings.optimizer) for name, config in recipe.optimizers.items()}
        self.accumulators = {names: self._create_accumulator(names) for names in {u.optimizers for u in recipe.updates}}
        # Each update has its own loss scale, because their gradients differ by orders of magnitude.
        is_fp16 = runtime.dtype == torch.float16
        self.scalers = {each.name: torch.GradScaler(runtime.device.type, enabled=is_fp16) for each in recipe.updates}
        self.skipped_count = torch.zeros((), dtype=torch.int64, device=runtime.device)
        self.graphs = CudaGraphRunner(runtime.device, settings.cuda_graphs)
        self.is_precompiled = False

    def sample_noise(self, step: int) -> Batch:
        """Return this rank's shard of the recipe's random tensors, which depend only on the seed and `step`."""
        device, batch_size = self.runtime.device, self.settings.batch
        generator = torch.Generator("cpu" if device.type == "meta" else device)
        generator.manual_seed(int(np.random.SeedSequence([self.settings.seed, step]).generate_state(1, np.uint64)[0]))
        noise = {}
        for name, (shape, uniform) in self.recipe.noise_specs.items():
            values = (torch.rand if uniform else torch.randn)(batch_size, *shape, generator=generator, device=device)
            noise[name] = values[self.context.get_shard(batch_size)].to(self.runtime.weight_dtype)
        return noise

    def step(self, batch: Batch, step: int) -> LossTerms:
        """Run the updates on this rank's samples and noise. Return each `update/term` of the global batch."""
        for name, config in self.recipe.optimizers.items():
            set_learning_rate(self.optimizers[name], config.lr * self.recipe.get_learning_rate_scale(step))
        batch = self.graphs.set_inputs(batch, self.recipe.update_schedules(step))
        if not self.is_precompiled:
            precompile(partial(self._run_passes, batch), self.runtime.device, self._show_compilation_progress)
            self.is_precompiled = True
        micro_batches, batch_size = self._split_batch(batch)
        terms: LossTerms = {}
        for update in self.recipe.updates:
            compute_gradients = partial(self._compute_gradients, update, micro_batches, batch_size)
            term_names, values, gradients = self.graphs.run(update.name, compute_gradients)
            self.accumulators[update.optimizers].all_reduce(values)
            terms |= dict(zip(term_names, values.clone(), strict=True))
            self._step_optimizers(update, gradients, step)
            del gradients  # frees them before the next update
        self._update_loss_scales()
        if buffers := list(self.ema_model.buffers()):
            torch._foreach_copy_(buffers, list(self.recipe.model.buffers()))
        return terms

    def export_model(self, step: int) -> StoredModel:
        weights = self.recipe.export_weights(self.ema_model.state_dict())
        return StoredModel.from_weights(weights, self.settings, self.dataset_info, step)

    def state_dict(self) -> tuple[dict[str, Tensor], FileHeader]:
        """Return the tensors and the metadata of a checkpoint."""
        tensors = self.networks.state_dict(prefix="weights.") | self.ema_model.state_dict(prefix="average.")
        for name, optimizer in self.optimizers.items():
            tensors |= {f"adam.{name}.{key}": value for key, value in get_adam_state(optimizer, self.names).items()}
        tensors |= {f"constants.{name}": value for name, value in self.recipe.constants.items()}
        loss_scales = {name: scaler.state_dict() for name, scaler in self.scalers.items()}
        return tensors, FileHeader(loss_scales=loss_scales, skipped=int(self.skipped_count))

    def load_state_dict(self, tensors: Mapping[str, Tensor], header: FileHeader) -> None:
        self.networks.load_state_dict(select_by_prefix(tensors, "weights"))
        self.ema_model.load_state_dict(select_by_prefix(tensors, "average"))
        for name, optimizer in self.optimizers.items():
            set_adam_state(optimizer, self.names, select_by_prefix(tensors, f"adam.{name}"))
        for name, value in select_by_prefix(tensors, "constants").items():
            self.recipe.constants[name].copy_(value)
        for name, scaler in self.scalers.items():
            if state := header["loss_scales"][name]:
                scaler.load_state_dict(state)
        self.skipped_count.fill_(header["skipped"])

    def _create_accumulator(self, optimizer_names: tuple[str, ...]) -> GradientAccumulator:
        parameters = [parameter for name in optimizer_names for parameter in self.recipe.optimizers[name].parameters]
        if self.context.world_size == 1:
            return GradientAccumulator(parameters)
        return DistributedGradientAccumulator(parameters, self.context)

    def _split_batch(self, batch: Batch) -> tuple[list[tuple[Batch, StepCache]], int]:
        """Return the micro-batches, each with an empty cache, and the number of samples."""
        batch_size = len(next(iter(batch.values())))
        size = self.settings.micro_batch or batch_size
        return [
            ({key: value[start : start + size] for key, value in batch.items()}, StepCache(size >= batch_size))
            for start in range(0, batch_size, size)
        ], batch_size

    def _run_passes(self, batch: Batch) -> None:
        """Run the forward and backward passes of a step, and undo their changes to buffers such as spectral norms'."""
        buffers = [(buffer, buffer.clone()) for buffer in self.networks.buffers()]
        micro_batches, batch_size = self._split_batch(batch)
        try:
            for update in self.recipe.updates:
                self._compute_gradients(update, micro_batches, batch_size)
        finally:
            for buffer, original in buffers:
                buffer.copy_(original)

    def _show_compilation_progress(self, compilations: Iterable[int], total: int) -> Iterable[int]:
        return tqdm(compilations, "compiling kernels", total, leave=False, unit="kernel")

    def _compute_gradients(
        self, update: Update, micro_batches: list[tuple[Batch, StepCache]], batch_size: int
    ) -> tuple[list[str], Tensor, list[Tensor]]:
        """Return the terms' names, and this rank's contributions to the stacked terms and to the gradients."""
        if update is self.recipe.updates[0]:
            self.recipe.begin_step()
        scaler, accumulator = self.scalers[update.name], self.accumulators[update.optimizers]
        gradients, values = None, []
        for batch, cache in micro_batches:
            weight = len(next(iter(batch.values()))) / (batch_size * self.context.world_size)
            with self.runtime.compile_regions():
                with self.runtime.autocast():
                    loss, terms = update.compute_loss(batch, cache)
                gradients = accumulator.accumulate(scaler.scale(loss * weight), gradients)
            values.append(
                torch.stack([term.detach().to(self.runtime.weight_dtype) for term in terms.values()]) * weight
            )
        assert gradients is not None
        return [f"{update.name}/{key}" for key in terms], sum(values[1:], values[0]), gradients

    def _step_optimizers(self, update: Update, gradients: list[Tensor], step: int) -> None:
        """The step's last optimizer also updates the EMA, so that a step that fails earlier leaves it unchanged."""
        parameters = self.accumulators[update.optimizers].parameters
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        for name in update.optimizers:
            is_last = update is self.recipe.updates[-1] and name == update.optimizers[-1]
            ema = list(zip(self.ema_model.parameters(), self.recipe.model.parameters(), strict=True)) if is_last else []
            ema_weight = 1 - min(EMA_DECAY, (1 + step) / (10 + step))
            step_optimizer(self.optimizers[name], self.scalers[update.name], ema, ema_weight)
        for parameter in parameters:
            parameter.grad = None

    def _update_loss_scales(self) -> None:
        """Runs after the last update, so that a failed step leaves the scales unchanged."""
        for scaler in self.scalers.values():
            if scaler.is_enabled():
                one = torch.ones((), device=self.runtime.device)
                previous_scale = scaler.scale(one)
                scaler.update()
                self.skipped_count += scaler.scale(one) < previous_scale  # only an overflow lowers the scale


class Snapshot:
    """A copy, on the device, of the state that a step's updates modify. It rolls back a step that fails partway."""

    def __init__(self, trainer: Trainer) -> None:
        tensors = [*trainer.networks.state_dict().values()]
        for optimizer in trainer.optimizers.values():
            tensors += [*get_moments(optimizer, trainer.names).values(), *get_step_counters(optimizer)]
        # `_foreach_copy_` uses one kernel for many tensors only if they have one dtype.
        groups = [[x for x in tensors if x.dtype == dtype] for dtype in {x.dtype for x in tensors}]
        self.pairs = [(group, [x.clone() for x in group]) for group in groups]

    def update(self) -> None:
        for originals, copies in self.pairs:
            torch._foreach_copy_(copies, originals)

    def restore(self) -> None:
        for originals, copies in self.pairs:
            torch._foreach_copy_(originals, copies)
