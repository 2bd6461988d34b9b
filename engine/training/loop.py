"""The training loop."""

import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from allaprima.engine.data import TrainingData, batches, select_loader
from allaprima.engine.data.rules import use_rules
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import Translator, create_translator
from allaprima.engine.report.page import write_report
from allaprima.engine.runtime.device import select_device
from allaprima.engine.runtime.distributed import init_distributed
from allaprima.engine.settings import Settings, resolve_settings
from allaprima.engine.storage.directory import RunDirectory
from allaprima.engine.training import checkpoints, scoring, setup
from allaprima.engine.training.advice import suggest_settings
from allaprima.engine.training.callbacks import Callback, run_callbacks
from allaprima.engine.training.logger import TrainingLogger
from allaprima.engine.training.signals import ForcedInterrupt, defer_signals
from allaprima.engine.training.trainer import Snapshot, Trainer

FLUSH_INTERVALS = {"cpu": 1, "cuda": 10}  # in steps; reading the losses synchronizes with the device


def train(settings: Settings | Mapping[str, Any], callbacks: Sequence[Callback] = ()) -> Translator:
    """Train until the setting `steps`, resuming from the last checkpoint in `out`, and return the EMA model.

    `settings` is a result of `resolve_settings`, or a mapping of its arguments. Each of `callbacks` is called on rank 0
    with a `TrainingEvent` for every step, and can stop the run. A signal or any exception first saves the last
    finished step. SIGINT then raises KeyboardInterrupt, and any other signal SystemExit(128 + signal).
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UsageError(f"callbacks must be a list of functions, got {callbacks!r}")
    if not isinstance(settings, Settings | Mapping):
        raise UsageError(f"settings must be a mapping or a result of resolve_settings, got {settings!r}")
    resolved = settings if isinstance(settings, Settings) else resolve_settings(**settings)
    with setup.restore_torch_options(), torch.enable_grad():
        trainer, step = _train_run(resolved, callbacks)
    return create_translator(trainer.export_model(step), replace(trainer.runtime, compiles=False))


def _train_run(settings: Settings, callbacks: Sequence[Callback]) -> tuple[Trainer, int]:
    """Return the trainer and its last step."""
    if settings.out is None:
        raise UsageError("the setting `out` is None; create the settings with resolve_settings, which sets it")
    run, device = RunDirectory(settings.out), select_device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with init_distributed(device) as context, ExitStack() as stack, _wrap_memory_errors(settings, context.world_size):
        context.get_shard(settings.batch)  # validates the batch size
        runtime = setup.create_runtime(settings, device, context.world_size)
        hardware = setup.describe_hardware(runtime, context.world_size, select_loader(settings.loader, device))
        setup.check_output_location(settings, run)
        if context.is_main_process:
            stack.enter_context(run.acquire_lock(settings))
        with use_rules(run.read_rules_version()):
            data, dataset_info = setup.scan_dataset(settings, run, context)
        saved_step = context.all_reduce_max(run.get_last_saved_step() if context.is_main_process else 0)
        changes = setup.check_learning_rates(settings, run, saved_step) if context.is_main_process else ""
        settings = setup.restore_init(settings, run) if saved_step and context.is_main_process else settings
        context.print(f"{settings.model} at {settings.size} px on {data.describe()}")
        context.print("; ".join(f"{key}: {value}" for key, value in hardware.items()))
        for message in setup.prepare_device(runtime, settings):
            print(message)

        trainer, logger = Trainer(settings, dataset_info, runtime, context), None
        if saved_step:
            checkpoints.load_checkpoint(trainer, run.get_checkpoint_path(saved_step))
        elif settings.init:
            context.print(checkpoints.load_initial_weights(trainer, settings.init))
        context.barrier()  # every rank has read the checkpoint
        if context.is_main_process and saved_step:
            checkpoints.restore_model_file(run, trainer, saved_step)
            write_report(run.path)
        if saved_step >= settings.steps:
            if context.is_main_process:
                run.prune_checkpoints(settings.keep)
            context.print(f"{run.path} is already at step {saved_step}. Increase --steps to resume it.")
            return trainer, saved_step
        if context.all_reduce_max(int(context.is_main_process and scoring.should_disable(trainer, data, saved_step))):
            trainer.settings = settings = settings.model_copy(update={"evaluate_every": 0})
        if context.is_main_process:
            run.remove_unsaved_outputs()
            print(f"Resuming {run.path} after step {saved_step}{changes}." if saved_step else f"Writing to {run.path}.")
            if not saved_step and (note := suggest_settings(settings, data.count_images("train"), device.type)):
                print(note)
            logger = stack.enter_context(closing(TrainingLogger(run, trainer, data, saved_step, hardware)))
        step, signal_exit = _run_steps(trainer, data, logger, callbacks, range(saved_step + 1, settings.steps + 1))
    if step == settings.steps:
        context.print(f"Done. See {run.get_sample_path(step)} and {run.path / 'report.html'}.")
    elif signal_exit:
        context.print(f"Saved step {step}. The same command resumes the run.")
    else:
        context.print(f"A callback stopped the run. Saved step {step}.")
    if signal_exit:
        raise signal_exit
    return trainer, step


def _run_steps(
    trainer: Trainer, data: TrainingData, logger: TrainingLogger | None, callbacks: Sequence[Callback], steps: range
) -> tuple[int, BaseException | None]:
    """Return the last step, and the exception to raise for a signal. `logger` is None except on rank 0."""
    settings, context, device = trainer.settings, trainer.context, trainer.runtime.device
    sharding = {"batch": settings.batch, "rank": context.rank, "ranks": context.world_size}
    flush_interval = FLUSH_INTERVALS[device.type]
    stream = batches(data, seed=settings.seed, steps=steps, device=device, loader=settings.loader, **sharding)
    with closing(stream), defer_signals() as stop_request:
        snapshot, finished_step = Snapshot(trainer), steps[0] - 1
        try:
            for step in steps:
                start_time = time.perf_counter()
                batch = next(stream)
                data_seconds = time.perf_counter() - start_time
                terms = trainer.step(batch | trainer.sample_noise(step), step)
                if logger:
                    logger.add_step(step, start_time, data_seconds, terms)
                snapshot.update()
                finished_step = step

                signal_number = context.all_reduce_max(stop_request.signal)
                sample = step in (1, steps[-1]) or step % settings.sample_every == 0
                evaluate = bool(settings.evaluate_every) and step % settings.evaluate_every == 0
                save = step == steps[-1] or bool(signal_number) or step % settings.save_every == 0
                if sample or evaluate or save or step == steps[0] or step % flush_interval == 0:
                    is_stopped = logger is not None and _write_outputs(logger, callbacks, step, sample, evaluate, save)
                    if context.all_reduce_max(int(is_stopped)) or signal_number:
                        break
        except (checkpoints.DivergenceError, ForcedInterrupt):
            raise
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # frees the failed step's activations
            context.report_failure()
            if logger and finished_step > logger.run.get_last_saved_step():
                snapshot.restore()
                logger.flush()
                checkpoints.save_checkpoint(logger.run, trainer, finished_step)
                print(f"Saved step {finished_step}.")
            raise
    return step, stop_request.create_exit(signal_number if step < steps[-1] else 0)


def _write_outputs(
    logger: TrainingLogger, callbacks: Sequence[Callback], step: int, sample: bool, evaluate: bool, save: bool
) -> bool:
    """Write the outputs up to `step`, and then run the callbacks. Return whether one of them stopped the run."""
    events = logger.flush(sample=sample, evaluate=evaluate)
    if save:
        checkpoints.save_checkpoint(logger.run, logger.trainer, step)
    logger.update_report(force=sample or evaluate or save)
    is_stopped = run_callbacks(callbacks, events)
    if is_stopped and not save:
        checkpoints.save_checkpoint(logger.run, logger.trainer, step)
        logger.update_report(force=True)
    return is_stopped


@contextmanager
def _wrap_memory_errors(settings: Settings, world_size: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        size = min(settings.micro_batch or settings.batch, settings.batch // world_size)
        hint = f"--micro-batch {size // 2} computes the same gradients" if size > 1 else "lower --size or --width"
        raise UsageError(f"out of memory with {size} images at once; {hint}") from None
