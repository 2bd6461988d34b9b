"""Multiple ranks and micro-batches give the gradients of one process at the same global batch."""

import itertools
import os
import signal
import socket
import sys
import time
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from allaprima.engine.data import batches
from allaprima.engine.errors import UsageError, run_command
from allaprima.engine.registry import get_model_spec
from allaprima.engine.runtime import distributed
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.runtime.distributed import DistributedContext, init_distributed
from allaprima.engine.settings import resolve_settings
from allaprima.engine.storage.directory import RunDirectory
from allaprima.engine.training.loop import train
from allaprima.engine.training.trainer import Trainer
from tests.engine.training import MODELS, TINY, launch_command, read_losses, run_training, spawn_process, write_domains

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_domains(tmp_path_factory.mktemp("data"))


def run_as_rank(rank, port, function, *args, **kwargs):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo"
    )
    function(*args, **kwargs)


def spawn_two_ranks(function, *args, **kwargs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [spawn_process(run_as_rank, rank, port, function, *args, **kwargs) for rank in range(2)]


def wait_for_exit_codes(processes):
    for process in processes:
        process.join(300)
    return [process.exitcode for process in processes]


def save_step_result(data, file, **flags):
    """Store the state and the losses after one step in float64. Adam's moments are the squared gradients."""
    settings = resolve_settings(**TINY | {"data": data, "diff_augment": True} | flags)
    images, inputs = get_model_spec(settings.model).recipe_class.scan_dataset(settings, data)
    with init_distributed(CPU) as ranks:
        trainer = Trainer(settings, inputs, Runtime(CPU, torch.float64), ranks)
        order = {
            "seed": 0,
            "batch": settings.batch,
            "steps": range(1, 2),
            "rank": ranks.rank,
            "ranks": ranks.world_size,
        }
        with closing(batches(images, device=CPU, loader="pillow", **order)) as stream:
            batch = {key: value.double() if value.is_floating_point() else value for key, value in next(stream).items()}
        terms = trainer.step(batch | trainer.sample_noise(1), 1)
    tensors = trainer.state_dict()[0] | terms
    save_file(
        {key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()},
        f"{file}{ranks.rank}",
    )


@pytest.mark.parametrize("model", MODELS)
def test_two_ranks_and_micro_batches_match_one_process(data, tmp_path, model):
    flags = MODELS[model]
    ranks = spawn_two_ranks(save_step_result, data, tmp_path / "ranks", **flags)
    save_step_result(data, tmp_path / "one", **flags)
    save_step_result(data, tmp_path / "micro", micro_batch=1, **flags)
    assert wait_for_exit_codes(ranks) == [0, 0]
    for name in ("ranks0", "ranks1", "micro0"):
        torch.testing.assert_close(load_file(tmp_path / name), load_file(tmp_path / "one0"), rtol=1e-7, atol=1e-8)


def test_uneven_micro_batches_are_weighted(data, tmp_path):
    save_step_result(data, tmp_path / "one", batch=3)
    save_step_result(data, tmp_path / "micro", batch=3, micro_batch=2)
    torch.testing.assert_close(load_file(tmp_path / "micro0"), load_file(tmp_path / "one0"), rtol=1e-7, atol=1e-8)


def test_world_size_can_change_and_signal_stops_all_ranks(data, tmp_path):
    out = run_training(data, tmp_path / "moved", steps=1)
    ranks = spawn_two_ranks(run_training, data, out, steps=1000, sample_every=2, compile="off")
    while not (out / "samples/0000002.png").exists():
        assert all(rank.is_alive() for rank in ranks)
        time.sleep(0.01)
    os.kill(ranks[1].pid, signal.SIGTERM)
    assert wait_for_exit_codes(ranks) == [143, 143]
    steps = RunDirectory(out).get_last_saved_step() + 1
    actual, expected = (
        read_losses(run_training(data, out, steps=steps)),
        read_losses(run_training(data, tmp_path / "one", steps=2)),
    )
    assert [row["step"] for row in actual] == list(range(1, steps + 1))
    assert actual[1] == pytest.approx(expected[1], rel=1e-3, abs=1e-5)


def run_with_failure(data, out, failing_rank, error):
    """`failing_rank` raises `error` in the last update of step 3, or exits if `error` is None."""
    compute_gradients, calls = Trainer._compute_gradients, itertools.count(1)

    def fail_or_compute(self, *args):
        if next(calls) == 12 and self.context.rank == failing_rank:
            raise error or os._exit(9)
        return compute_gradients(self, *args)

    Trainer._compute_gradients = fail_or_compute
    run_command(lambda: run_training(data, out, steps=5))


@pytest.fixture(scope="module")
def two_rank_run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert wait_for_exit_codes(spawn_two_ranks(run_training, data, out, steps=2)) == [0, 0]
    return out


@pytest.mark.parametrize(("rank", "error"), [(0, MemoryError), (1, MemoryError), (1, None)])
def test_failure_on_one_rank_saves_last_finished_step(data, two_rank_run, tmp_path, rank, error):
    assert wait_for_exit_codes(spawn_two_ranks(run_with_failure, data, tmp_path, rank, error)) == [1, 1 if error else 9]
    assert (
        RunDirectory(tmp_path).get_checkpoint_path(2).read_bytes()
        == RunDirectory(two_rank_run).get_checkpoint_path(2).read_bytes()
    )
    assert read_losses(tmp_path) == read_losses(two_rank_run)


def train_until_callback_stops(data, out):
    def stop_at_step_two(event):
        with (out / "events.txt").open("a") as file:
            print(os.environ["RANK"], event.step, file=file)
        if event.step == 2:
            event.stop_training()

    assert train(TINY | {"data": data, "out": out, "steps": 5}, [stop_at_step_two]).step == 2


def test_callback_runs_on_rank_0_and_stops_all_ranks(data, two_rank_run, tmp_path):
    assert wait_for_exit_codes(spawn_two_ranks(train_until_callback_stops, data, tmp_path)) == [0, 0]
    assert (tmp_path / "events.txt").read_text() == "0 1\n0 2\n"
    assert RunDirectory(tmp_path).get_last_saved_step() == 2 and read_losses(tmp_path) == read_losses(two_rank_run)


def train_until_callback_exits(data, out):
    train(TINY | {"data": data, "out": out, "steps": 5}, [lambda event: event.step == 2 and sys.exit(7)])


def test_exit_in_callback_saves_and_stops_all_ranks(data, two_rank_run, tmp_path):
    assert wait_for_exit_codes(spawn_two_ranks(train_until_callback_exits, data, tmp_path)) == [7, 1]
    assert RunDirectory(tmp_path).get_last_saved_step() == 2 and read_losses(tmp_path) == read_losses(two_rank_run)


def join_three_groups():
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    for late_rank in (0, 1, 0):
        time.sleep(0.3 * (os.environ["RANK"] == str(late_rank)))  # the other rank finds the last group's keys first
        with init_distributed(CPU) as context:
            assert context.all_reduce_max(context.rank) == 1
            with pytest.raises(UsageError, match="creates its own process group"), init_distributed(CPU):
                pass


def test_one_script_can_train_several_runs():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)  # torchrun's, which outlives each group
    assert wait_for_exit_codes([spawn_process(run_as_rank, i, store.port, join_three_groups) for i in (0, 1)]) == [0, 0]


def test_nccl_receives_device_id(monkeypatch):
    def raise_options(backend, **options):
        raise LookupError(options["device_id"])

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(distributed, "_connect_to_store", lambda: (torch.distributed.HashStore(), 0, 2))
    monkeypatch.setattr(torch.distributed, "init_process_group", raise_options)
    with pytest.raises(LookupError, match="cuda:1"), init_distributed(torch.device("cuda", 1)):
        pass


def test_usage_error_on_rank_0_stops_all_ranks(tmp_path):
    assert wait_for_exit_codes(spawn_two_ranks(run_training, tmp_path / "absent", tmp_path / "run")) == [1, 1]


def test_batch_must_be_divisible_by_world_size():
    with pytest.raises(UsageError, match="batch = 8 is not divisible by the world size, 3"):
        DistributedContext(0, 3).get_shard(8)


@pytest.mark.slow
def test_torchrun_runs_the_same_command(data, tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    process = launch_command(data, tmp_path, torchrun, steps=2)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "ranks: 2" in output and output.count("Done.") == 1 and len(read_losses(tmp_path)) == 2
