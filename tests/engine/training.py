"""Tiny data and runs for the tests of training."""

import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from allaprima.engine.settings import resolve_settings
from allaprima.engine.storage.directory import RunDirectory
from allaprima.engine.storage.files import load_tensors
from allaprima.engine.training.loop import train

ROOT = Path(__file__).parents[2]
TINY = {"size": 32, "width": 1 / 16, "batch": 2, "device": "cpu", "precision": "fp32"}
MODELS = {
    "bottleneck": {},
    "cfft": {"model": "cfft", "size": 64, "vgg": "vgg16"},
    "munit": {"model": "munit", "size": 64, "noise": 1, "penalty_weight": 8e-4},
    "bottleneck-fast": {"preset": "fast", "evaluate_every": 0},
    "cfft-fast": {"model": "cfft", "size": 64, "preset": "fast", "evaluate_every": 0},
}


def write_domains(directory, names=("cat", "dog"), suffix="png"):
    for number, name in enumerate(names):
        (directory / name).mkdir(parents=True)
        for index in range(3):
            pixels = np.random.RandomState(10 * number + index).randint(0, 256, (5, 6, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((72, 64), Image.Resampling.BILINEAR).save(
                directory / name / f"{index}.{suffix}"
            )
    return directory


def run_training(data, out, **flags):
    train(resolve_settings(**TINY | {"data": data, "out": out} | flags))
    return out


def spawn_process(function, *args, **kwargs):
    """Call `function` in a new process, forked from a server that has imported PyTorch once for all tests."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    process = context.Process(target=function, args=args, kwargs=kwargs, daemon=True)
    process.start()
    return process


def build_command(data, out, launcher=(), **flags):
    flags = TINY | {"data": data, "out": out} | flags
    arguments = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
    return [sys.executable, *launcher, "-m", "engine.train", *arguments]


def launch_command(*args, **kwargs):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(build_command(*args, **kwargs), cwd=ROOT, start_new_session=True, **pipes)


def load_last_checkpoint(out):
    directory = RunDirectory(out)
    return load_tensors(directory.get_checkpoint_path(directory.get_last_saved_step()))[0]


def read_log(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


def read_losses(out):
    return [{key: value for key, value in row.items() if key.startswith(("loss/", "step"))} for row in read_log(out)]


def read_files(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.name != ".lock"}
