"""Replayed CUDA graphs give the same results as eager execution."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

from allaprima.engine.inference import create_translator, load
from allaprima.engine.inference import translator as translator_module
from allaprima.engine.runtime import graphs
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.runtime.graphs import CudaGraphRunner
from allaprima.engine.storage.model import load_model
from tests.engine.runs import PICTURE, write_cfft_run, write_munit_run, write_stargan_run
from tests.engine.training import MODELS, read_losses, run_training, spawn_process, write_domains

# The diversity weight falls in every step, and its term ends in the fifth.
SCHEDULES = {"bottleneck": {"diversity_steps": 4}, "cfft": {"hiformer": ["4x1"]}, "munit": {"halve_every": 4}}
RUN_WRITERS = {"bottleneck": write_stargan_run, "cfft": lambda x: write_cfft_run(x, PICTURE), "munit": write_munit_run}


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("micro_batch", [2, 1])
def test_training_with_graphs_equals_eager(tmp_path, model, micro_batch):
    """Adam magnifies any rounding difference, so both runs are deterministic, which is a process-wide option."""
    data = write_domains(tmp_path / "data")
    flags = MODELS[model] | {"device": "cuda", "precision": "auto", "deterministic": True, "steps": 7}
    flags |= {"micro_batch": micro_batch, "diff_augment": True} | SCHEDULES.get(model, {})
    for name in ("replayed", "eager"):
        process = spawn_process(run_training, data, tmp_path / name, **flags, cuda_graphs=name == "replayed")
        process.join()
        assert process.exitcode == 0
    assert read_losses(tmp_path / "replayed") == read_losses(tmp_path / "eager")


@pytest.mark.gpu
@pytest.mark.parametrize("model", RUN_WRITERS)
def test_translation_graphs_replay_in_16_bits_in_and_out_of_inference_mode(tmp_path, model):
    translator = load(RUN_WRITERS[model](tmp_path), batch=2)
    inputs = torch.rand(2, 2, 3, translator.size, translator.size) * 2 - 1
    options = {} if model == "cfft" else {"domain": "dog"}
    with torch.inference_mode():
        eager = translator.translate(*inputs, **options)
        translator.translate(*-inputs, **options)  # captures the graphs
    torch.testing.assert_close(translator.translate(*inputs, **options), eager, rtol=0, atol=0)


@pytest.mark.gpu
def test_graphs_survive_the_destruction_of_other_runners():
    """More runners than PyTorch has streams are created and destroyed, as by the evaluations of a long run."""
    x = torch.randn(256, 4096, device="cuda", dtype=torch.float16)

    def multiply(runner):
        static_x = runner.set_inputs(x)
        return runner.run("product", lambda: static_x @ static_x.T).clone()

    survivor, expected = CudaGraphRunner(x.device), x @ x.T
    for _ in range(graphs.STREAM_POOL_SIZE + 2):
        for runner in (survivor, CudaGraphRunner(x.device)):
            torch.testing.assert_close([multiply(runner) for _ in range(2)], [expected] * 2)
        assert runner._stream not in (None, survivor._stream)


@pytest.fixture
def mock_cuda(monkeypatch):
    """Replaces CUDA's graphs and streams. Returns each capture's stream, and the number of captures at its end."""
    captures, active_captures = [], []

    @contextmanager
    def capture(graph, pool, stream, mode):
        active_captures.append(stream)
        yield
        time.sleep(0.01)  # lets another thread start a capture
        captures.append((stream, len(active_captures)))
        active_captures.remove(stream)

    for name in ("CUDAGraph", "graph_pool_handle", "device"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(graphs, "_list_streams", lambda _: ["first", "second"])
    return captures


def capture_with_new_runner(_=None):
    runner = CudaGraphRunner(torch.device("cuda"))
    for value in (1.0, 2.0):
        assert runner.run("pass", runner.set_inputs(torch.tensor(value)).neg) == -value
    return runner


def test_runners_own_their_streams_and_capture_one_at_a_time(mock_cuda):
    with ThreadPoolExecutor(3) as pool:
        runners = list(pool.map(capture_with_new_runner, range(3)))
    assert sorted(mock_cuda) == [("first", 1), ("second", 1)]  # the third runner is eager
    runners = [runner for runner in runners if runner._stream == "first"]
    gc.collect()
    capture_with_new_runner()
    assert mock_cuda[2:] == [("second", 1)]


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_translator_follows_the_setting_and_ignores_inference_mode(tmp_path, monkeypatch, mock_cuda, cuda_graphs):
    monkeypatch.setattr(translator_module, "CudaGraphRunner", lambda _, x: CudaGraphRunner(torch.device("cuda"), x))
    monkeypatch.setattr(Runtime, "compile", lambda _, function: function)
    model = load_model(write_stargan_run(tmp_path))
    model = replace(model, settings=model.settings.model_copy(update={"cuda_graphs": cuda_graphs}))
    translator = create_translator(model, Runtime(torch.device("cpu"), compiles=True), 1)
    source = torch.rand(1, 3, translator.size, translator.size)
    with torch.inference_mode():
        expected = translator.translate(source, domain="dog")
    torch.testing.assert_close(translator.translate(source, domain="dog"), expected)
    assert len(mock_cuda) == 2 * cuda_graphs


@pytest.mark.gpu
@pytest.mark.parametrize("model", RUN_WRITERS)
@pytest.mark.parametrize("compiles", [False, True])
def test_translation_with_graphs_matches_eager(tmp_path, model, compiles):
    directory = RUN_WRITERS[model](tmp_path)
    eager = load(directory, precision="fp32", batch=16)  # only full batches are replayed
    replayed = load(directory, precision="fp32", batch=2, compile=compiles)
    sources, references = torch.rand(2, 9, 3, eager.size, eager.size) * 2 - 1
    options = {} if model == "cfft" else {"domain": "dog"}
    actual, expected = (each.translate(sources, references, **options) for each in (replayed, eager))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02)
