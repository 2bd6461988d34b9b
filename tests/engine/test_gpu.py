"""End-to-end runs on a GPU."""

import pytest
import torch

from allaprima.engine.inference import load
from tests.engine.training import (
    MODELS,
    load_last_checkpoint,
    read_log,
    read_losses,
    run_training,
    spawn_process,
    write_domains,
)

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("model", MODELS)]


@pytest.fixture
def flags(model):
    return MODELS[model] | {"device": "cuda", "precision": "auto"}


def test_compiled_losses_match_eager(tmp_path, flags):
    data = write_domains(tmp_path / "data")
    eager, compiled = (
        read_losses(run_training(data, tmp_path / mode, **flags, steps=2, compile=mode))[0] for mode in ("off", "on")
    )
    assert compiled == pytest.approx(eager, rel=0.1, abs=0.1)


def test_gpu_run_translates_equally_on_gpu_and_cpu(tmp_path, flags, loader):
    data = write_domains(tmp_path / "data", suffix="jpg")
    out = run_training(data, tmp_path / "run", **flags, steps=3, loader=loader)
    source = torch.rand(1, 3, 64, 64) * 2 - 1
    results = [
        load(out, device=name, precision="fp32").translate(source, data / "cat/0.jpg") for name in ("cuda", "cpu")
    ]
    torch.testing.assert_close(results[0].cpu(), results[1], rtol=0, atol=0.02)


def test_fp16_loss_scale_converges(tmp_path, flags):
    out = run_training(write_domains(tmp_path / "data"), tmp_path / "run", **flags | {"precision": "fp16"}, steps=30)
    skipped = [record["skipped"] for record in read_log(out)]
    assert skipped[-1] - skipped[-6] <= 2


def test_deterministic_resume_is_bit_exact(tmp_path, flags):
    data = write_domains(tmp_path / "data")
    for name, steps in (("uninterrupted", 4), ("stopped", 2), ("stopped", 4)):
        # `deterministic` is a process-wide option.
        process = spawn_process(run_training, data, tmp_path / name, **flags, steps=steps, deterministic=True)
        process.join()
        assert process.exitcode == 0
    torch.testing.assert_close(
        load_last_checkpoint(tmp_path / "stopped"), load_last_checkpoint(tmp_path / "uninterrupted"), rtol=0, atol=0
    )
