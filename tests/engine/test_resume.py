"""After any kind of stop, resuming gives the weights and the log of an uninterrupted run."""

import errno
import itertools
import os
import random
import signal
import sys
import time

import pytest
import torch

from allaprima.engine.data import DomainData
from allaprima.engine.errors import UsageError
from allaprima.engine.recipes.stargan.paper import PaperRecipe
from allaprima.engine.recipes.stargan.recipe import StarganRecipe
from allaprima.engine.storage import files
from allaprima.engine.storage.directory import RunDirectory
from allaprima.engine.storage.model import load_model
from allaprima.engine.training.trainer import Trainer
from tests.engine.training import (
    MODELS,
    launch_command,
    load_last_checkpoint,
    read_log,
    read_losses,
    run_training,
    spawn_process,
    write_domains,
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_domains(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def uninterrupted_run(data, tmp_path_factory):
    return run_training(data, tmp_path_factory.mktemp("unbroken"), steps=3)


def assert_same_run(out, expected):
    torch.testing.assert_close(load_last_checkpoint(out), load_last_checkpoint(expected), rtol=0, atol=0)
    assert (out / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    assert read_losses(out) == read_losses(expected)
    assert not list(out.rglob("*.partial"))


def wait_until(condition, is_alive, poll_interval=0.001):
    while not condition():
        assert is_alive()
        time.sleep(poll_interval)


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("bottleneck", "bf16"),
        ("bottleneck", "fp16"),
        ("cfft", "fp32"),
        ("bottleneck-fast", "bf16"),
        ("cfft-fast", "fp32"),
    ],
)
def test_resuming_is_bit_exact(data, tmp_path, model, precision):
    flags = MODELS[model] | {"precision": precision, "batch": 1}
    flags |= {"cycle_weight": 1e4} if precision == "fp16" else {}  # overflows, so that the loss scale changes
    uninterrupted = run_training(data, tmp_path / "whole", steps=2, **flags)
    run_training(data, tmp_path / "parts", steps=1, **flags)
    assert_same_run(run_training(data, tmp_path / "parts", steps=2, **flags), uninterrupted)
    skipped = read_log(tmp_path / "parts")[-1]["skipped"]
    assert skipped == read_log(uninterrupted)[-1]["skipped"] and (skipped > 0) == (precision == "fp16")


@pytest.mark.parametrize("file_name", ["0000002.safetensors", "0000003.safetensors", "model.safetensors"])
def test_resume_after_full_disk_is_exact(data, uninterrupted_run, tmp_path, monkeypatch, file_name):
    run_training(data, tmp_path, steps=1)
    fsync = os.fsync

    def fsync_with_full_disk(descriptor):
        if (
            any(tmp_path.rglob(f".{file_name}.*.partial"))
            and RunDirectory(tmp_path).get_last_saved_step() >= ("model" in file_name) + 1
        ):
            os.ftruncate(descriptor, 1000)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"No space left.*{file_name}"):
        patch.setattr(files.os, "fsync", fsync_with_full_disk)
        run_training(data, tmp_path, steps=3, save_every=1, keep=1)
    assert load_model(tmp_path).step >= 1
    with (tmp_path / "log.jsonl").open("a") as log:
        log.write('{"step": 4, "images_')
    assert_same_run(run_training(data, tmp_path, steps=3, save_every=1, keep=1), uninterrupted_run)


def test_sigint_saves_checkpoint(data, tmp_path):
    process = launch_command(data, tmp_path, steps=1000, compile="off")
    wait_until((tmp_path / "samples/0000001.png").exists, lambda: process.poll() is None)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and "Traceback" not in output
    assert f"Saved step {RunDirectory(tmp_path).get_last_saved_step()}." in output


def run_with_signal(data, out, number, disposition):
    """Sends `number` to this process in the middle of step 2."""
    signal.signal(number, disposition)
    step = Trainer.step

    def signal_and_step(self, batch, index):
        if index == 2:
            signal.raise_signal(number)
        return step(self, batch, index)

    Trainer.step = signal_and_step
    run_training(data, out, steps=3)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_signal_saves_current_step(data, uninterrupted_run, tmp_path, name):
    process = spawn_process(run_with_signal, data, tmp_path, signal.Signals[name], signal.SIG_DFL)
    process.join()
    assert process.exitcode == 128 + signal.Signals[name]
    assert RunDirectory(tmp_path).get_last_saved_step() == len(read_log(tmp_path)) == 2
    assert_same_run(run_training(data, tmp_path, steps=3), uninterrupted_run)


def exit_with_code_99(number, frame):
    sys.exit(99)


def test_exit_in_own_signal_handler_saves_current_step(data, uninterrupted_run, tmp_path):
    process = spawn_process(run_with_signal, data, tmp_path, signal.SIGUSR1, exit_with_code_99)
    process.join()
    assert (process.exitcode, RunDirectory(tmp_path).get_last_saved_step()) == (99, 2)
    assert_same_run(run_training(data, tmp_path, steps=3), uninterrupted_run)


def test_ignored_sighup_does_not_stop_training(data, tmp_path):
    process = spawn_process(run_with_signal, data, tmp_path, signal.SIGHUP, signal.SIG_IGN)
    process.join()
    assert (process.exitcode, RunDirectory(tmp_path).get_last_saved_step()) == (0, 3)


def fail_on_call(monkeypatch, owner, name, call_number, error):
    function, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*args, **kwargs):
        if next(calls) == call_number:
            raise error
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)


@pytest.mark.parametrize(
    ("owner", "name", "call_number", "error", "message"),
    [
        (DomainData, "augment_batch", 4, UsageError("truncated image"), "truncated image"),  # call 1 is the preview
        (PaperRecipe, "compute_generator_reference_loss", 3, torch.OutOfMemoryError(), "--micro-batch 1"),
        (StarganRecipe, "generate_samples", 2, MemoryError(), "--micro-batch 1"),
    ],
)
def test_error_saves_last_finished_step(
    data, uninterrupted_run, tmp_path, monkeypatch, owner, name, call_number, error, message
):
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=message):
        fail_on_call(patch, owner, name, call_number, error)
        run_training(data, tmp_path, steps=3, sample_every=2)
    assert RunDirectory(tmp_path).get_last_saved_step() == len(read_log(tmp_path)) == 2
    assert_same_run(run_training(data, tmp_path, steps=3), uninterrupted_run)


@pytest.mark.parametrize(("model", "precision"), [("bottleneck", "fp16"), ("cfft", "fp32")])
def test_failed_step_restores_buffers_and_loss_scales(data, tmp_path, monkeypatch, model, precision):
    flags = MODELS[model] | {"precision": precision, "batch": 1}
    expected = run_training(data, tmp_path / "expected", steps=1, **flags)
    fail_on_call(monkeypatch, Trainer, "_compute_gradients", 4 if model == "cfft" else 8, torch.OutOfMemoryError())
    with pytest.raises(UsageError, match="out of memory"):
        run_training(data, tmp_path / "failed", steps=2, **flags)
    assert (
        RunDirectory(tmp_path / "failed").get_checkpoint_path(1).read_bytes()
        == RunDirectory(expected).get_checkpoint_path(1).read_bytes()
    )


@pytest.mark.parametrize(
    ("model", "kills"), [("bottleneck", 4), *(pytest.param(model, 20, marks=pytest.mark.slow) for model in MODELS)]
)
def test_resume_after_random_sigkill_is_exact(data, tmp_path, model, kills):
    out, rng, flags = tmp_path / "killed", random.Random(0), MODELS[model]
    for kill in range(kills):
        saved = RunDirectory(out).get_last_saved_step()
        process = spawn_process(run_training, data, out, steps=1000, save_every=1, keep=1, compile="off", **flags)
        wait_until(lambda: RunDirectory(out).get_last_saved_step() > saved, process.is_alive)  # noqa: B023
        if kill % 2:
            wait_until(lambda: any(out.rglob(f".*.safetensors.{process.pid}.partial")), process.is_alive)  # noqa: B023
        else:
            time.sleep(rng.uniform(0, 0.4))
        process.kill()
        process.join()
    steps = RunDirectory(out).get_last_saved_step() + 1
    assert_same_run(
        run_training(data, out, steps=steps, **flags), run_training(data, tmp_path / "whole", steps=steps, **flags)
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_memory_is_constant_over_2000_steps(data, tmp_path, model):
    flags = MODELS[model] | {"steps": 2100, "batch": 1, "save_every": 100, "sample_every": 100, "compile": "off"}
    process = spawn_process(run_training, data, tmp_path, **flags)

    def get_resident_bytes(step):
        wait_until(RunDirectory(tmp_path).get_sample_path(step).exists, process.is_alive, pause=0.2)
        with open(f"/proc/{process.pid}/statm") as memory:
            return int(memory.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    early, late = get_resident_bytes(300), get_resident_bytes(2000)
    process.kill()
    print(f"resident: {early >> 20} MiB at step 300, {late >> 20} MiB at step 2000")
    assert late - early < 30 * 2**20
