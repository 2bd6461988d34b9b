"""Prepares a run's runtime and data set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from allaprima import kernels
from allaprima.engine.data import TrainingData
from allaprima.engine.errors import UsageError
from allaprima.engine.registry import get_model_spec
from allaprima.engine.runtime.device import Runtime, can_compile, select_precision, should_compile
from allaprima.engine.runtime.distributed import DistributedContext
from allaprima.engine.settings import Settings
from allaprima.engine.settings.base import to_absolute_path
from allaprima.engine.settings.stored import DatasetInfo, read_run_record, read_toml
from allaprima.engine.storage.directory import RunDirectory


def create_runtime(settings: Settings, device: torch.device, world_size: int = 1) -> Runtime:
    if settings.compile == "on" and not can_compile(device):
        raise UsageError("compile = on needs gcc and g++, or the compilers named by CC and CXX")
    image_count = settings.steps * settings.batch // world_size
    use_compile = should_compile(settings.compile, device, image_count, settings.size, settings.width)
    return Runtime(device, select_precision(device, settings.precision), use_compile)


@contextmanager
def restore_torch_options() -> Iterator[None]:
    """Restore the global options that `prepare_device` sets, so that they do not affect the calling program."""
    mode, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    try:
        yield
    finally:
        if torch.get_deterministic_debug_mode() != mode:  # the call below imports Inductor, which is slow
            torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)
        torch.backends.cudnn.benchmark = benchmark


def prepare_device(runtime: Runtime, settings: Settings) -> list[str]:
    """Set PyTorch's global options, and self-check the Triton kernels on a GPU. Return a message for each failure."""
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if runtime.device.type != "cuda":
        return []
    torch.backends.cudnn.benchmark = not settings.deterministic
    operators = get_model_spec(settings.model).recipe_class.select_class(settings).OPERATORS
    results = kernels.self_check(
        runtime.device, dtypes=[runtime.dtype], operators=operators and {*operators, "FusedAdam"}
    )
    return [str(result) for result in results if result.failed]


def describe_hardware(runtime: Runtime, world_size: int, loader: str) -> dict[str, str]:
    return {
        "device": runtime.describe_device(),
        "ranks": str(world_size),
        "precision": str(runtime.dtype).removeprefix("torch."),
        "compiled": "yes" if runtime.compiles else "no",
        "loader": loader,
        "torch": torch.__version__,
    }


def check_learning_rates(settings: Settings, run: RunDirectory, saved_step: int) -> str:
    """Return a clause for each learning rate that differs from the one that `run` last trained with.

    Raise `UsageError` if no step is left, because the stored model would appear to result from the new rate.
    """
    stored = read_run_record(run.path)["settings"] if saved_step else {}
    values = {name: getattr(settings, name) for name in sorted(settings.list_learning_rates())}
    changes = "".join(f"; {name} was {stored[name]}, now {x}" for name, x in values.items() if stored.get(name, x) != x)
    if changes and saved_step >= settings.steps:
        raise UsageError(
            f"{run.path} is already at step {saved_step}{changes}. Increase --steps, or choose another --out"
        )
    return changes


def restore_init(settings: Settings, run: RunDirectory) -> Settings:
    """Return `settings` with the `init` that `run` started from, because a resumed run loads only its checkpoint."""
    stored = read_toml(run.settings).get("init") if run.settings.exists() else None
    init = to_absolute_path(Path(stored)) if stored else None
    if settings.init not in (None, init):
        print(f"Note: --init {settings.init} is not used, because {run.path} resumes from its checkpoint.")
    return settings.model_copy(update={"init": init})


def check_output_location(settings: Settings, run: RunDirectory) -> None:
    """Reject a run directory inside an input directory, where its sample grids would become training images."""
    for key, value in settings.model_dump(exclude={"out", "init"}).items():
        for path in value if isinstance(value, tuple) else [value]:
            if isinstance(path, Path) and run.path.resolve().is_relative_to(path.resolve()):
                raise UsageError(f"the run directory {run.path} is inside {key} = {path}; choose another --out")


def scan_dataset(
    settings: Settings, run: RunDirectory, context: DistributedContext
) -> tuple[TrainingData, DatasetInfo]:
    recipe_class, directory = get_model_spec(settings.model).recipe_class, settings.data or run.demo_data
    if context.is_main_process:  # first, so that the other ranks find the scan cached
        if not settings.data and not (run.get_last_saved_step() and directory.exists()):
            recipe_class.write_demo(settings, run.create_demo_directory())
        data, info = recipe_class.scan_dataset(settings, directory)
        run.check_data(data, info)
    context.barrier()
    if not context.is_main_process:
        data, info = recipe_class.scan_dataset(settings, directory)
    digest = int(data.fingerprint[:15], 16)
    if context.all_reduce_max(digest) != digest:
        raise UsageError(f"the ranks see different files in {directory}")
    return data, info
