"""Translation of a batch in the style of one reference each, through the Python interface and the command line."""

import copy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from allaprima.engine.data.demo import load_demo_photos
from allaprima.engine.inference import create_translator, load
from allaprima.engine.inference.exporting import export
from allaprima.engine.registry import get_model_spec
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import validate_settings
from allaprima.engine.settings.stored import MODEL_FILE
from allaprima.engine.storage.files import select_by_prefix
from allaprima.engine.storage.model import StoredModel, save_model
from allaprima.models.stargan.official import convert_official_weights
from bench.baselines import cfft, munit, stargan
from bench.baselines.config import BaselineConfig
from bench.harness import DEVICE
from bench.machine import DTYPE
from bench.operators import BATCH_SIZE, randn
from bench.steps import DOMAINS, convert_munit_weights, get_tuned_config


def build_bottleneck(size, width):
    """Return a stored model, and a function that builds a baseline with the same weights."""
    networks = stargan.build_networks(size, len(DOMAINS), width)
    weights = select_by_prefix(
        convert_official_weights({name: network.state_dict() for name, network in networks.items()}), "model"
    )
    settings = validate_settings({"model": "bottleneck", "size": size, "width": width})

    def build_baseline(config):
        baseline = stargan.apply_config(copy.deepcopy(networks), config).to(DEVICE).eval()
        domain = torch.zeros(BATCH_SIZE, dtype=torch.int64, device=DEVICE)
        return lambda source, reference: baseline.generator(source, baseline.style_encoder(reference, domain)).clamp(
            -1, 1
        )

    return StoredModel.from_weights(weights, settings, {"domains": DOMAINS}, 0), build_baseline


def build_cfft(size, width):
    settings, inputs = (
        validate_settings({"model": "cfft", "size": size, "width": width}),
        {"content": [{"kind": "picture"}]},
    )
    weights = (
        get_model_spec("cfft")
        .recipe_class.build_network(settings, get_model_spec(settings.model).recipe_class.INFO_CLASS(**inputs))
        .state_dict()
    )

    def build_baseline(config):
        baseline = cfft.Translator(cfft.ModelConfig(size, width, (3,), color_skip=True, rewrites=config.rewrites))
        baseline.load_state_dict(weights, strict=False)
        for conv in (conv for conv in baseline.modules() if isinstance(conv, cfft.SpectralConv)):
            conv.__class__ = torch.nn.Conv2d  # a stored model's weights are already normalized
        baseline.to(DEVICE, memory_format=config.memory_format).eval()
        return lambda source, reference: baseline([source], reference)[0]

    return StoredModel.from_weights(weights, settings, inputs, 0), build_baseline


def build_munit(size, width):
    networks = munit.build_networks(width)
    weights = select_by_prefix(convert_munit_weights(networks), "model")
    settings = validate_settings({"model": "munit", "size": size, "width": width})

    def build_baseline(config):
        baseline = munit.apply_config(copy.deepcopy(networks), config).to(DEVICE).eval()
        target, other = baseline.gen_a, baseline.gen_b
        return lambda source, reference: target.decode(other.encode_content(source), target.encode_style(reference))

    return StoredModel.from_weights(weights, settings, {"domains": DOMAINS[:2]}, 0), build_baseline


MODEL_BUILDERS = {"bottleneck": build_bottleneck, "cfft": build_cfft, "munit": build_munit}


def create_baseline_call(function, config, *inputs):
    if config.compile:
        options = {"freezing": True, "triton.cudagraphs": config.cuda_graph}
        function = torch.compile(function, dynamic=False, options=options)
    inputs = [x.contiguous(memory_format=config.memory_format) for x in inputs]

    def call():
        torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad(), torch.autocast(DEVICE.type, config.autocast, enabled=config.autocast is not None):
            return function(*inputs)

    return call


@pytest.mark.parametrize("contender", ["engine", "tuned", "plain"])
@pytest.mark.parametrize(
    ("model", "size", "use_compile"),
    [
        *(pytest.param(model, 128, False, id=f"{model}-128-eager") for model in MODEL_BUILDERS),
        pytest.param("bottleneck", 512, False, id="bottleneck-512-eager"),
        pytest.param("cfft", 512, False, id="cfft-512-eager", marks=pytest.mark.slow),
        *(pytest.param(model, 512, True, id=f"{model}-512", marks=pytest.mark.slow) for model in MODEL_BUILDERS),
    ],
)
def test_batch(run_benchmark, model, size, use_compile, contender):
    def build_calls():
        torch.manual_seed(0)
        runtime, (stored, build_baseline) = Runtime(DEVICE, DTYPE, use_compile), MODEL_BUILDERS[model](size, 1)
        engine, domain = create_translator(stored, runtime, BATCH_SIZE), None if model == "cfft" else DOMAINS[0]
        inputs = [randn(BATCH_SIZE, 3, size, size, dtype=torch.float32).tanh() for _ in range(2)]
        tuned_config = replace(get_tuned_config(runtime), channels_last=True)  # inference has no weight gradients
        return {"engine": lambda: engine.translate(*inputs, domain=domain)} | {
            name: create_baseline_call(build_baseline(config), config, *inputs)
            for name, config in (("tuned", tuned_config), ("plain", BaselineConfig()))
        }

    # Random weights amplify 16-bit rounding to several percent of a pixel value.
    run_benchmark(
        f"translate-{model}-{size}{'' if use_compile else '-eager'}",
        contender,
        build_calls,
        tolerance=0.1,
        images=BATCH_SIZE,
    )


@pytest.mark.skipif(DEVICE.type != "cpu", reason="compares the CPU builds of the runtimes")
@pytest.mark.slow
@pytest.mark.parametrize("contender", ["engine", "onnxruntime", "openvino"])
@pytest.mark.parametrize("model", ["bottleneck", "cfft"])
def test_runtimes(run_benchmark, monkeypatch, tmp_path, model, contender):
    """At 512 px, against the exported model. OpenVINO chooses its precision by the CPU, as the engine does."""
    monkeypatch.setenv("CI", "true")  # disables the telemetry that importing OpenVINO sends
    onnxruntime, openvino = map(pytest.importorskip, ("onnxruntime", "openvino"))

    def build_calls():
        torch.manual_seed(0)
        save_model(tmp_path / MODEL_FILE, stored := MODEL_BUILDERS[model](512, 1)[0])
        shapes = export(tmp_path, path := tmp_path / "model.onnx")
        images = {name: randn(1, *shape, dtype=torch.float32).tanh() for name, shape in shapes.items() if shape}
        arrays = {name: images.get(name, torch.zeros(1, dtype=torch.int64)).contiguous().numpy() for name in shapes}
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # leaves the cores to the next contender
        session, graph = onnxruntime.InferenceSession(path, options), openvino.Core().read_model(path)
        graph.reshape({name: list(array.shape) for name, array in arrays.items()})
        compiled = openvino.compile_model(graph, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
        engine = create_translator(stored, Runtime(DEVICE, DTYPE, True), 1)
        return {
            "engine": lambda: engine.translate(*images.values(), domain=DOMAINS[0] if "domain" in shapes else None),
            "onnxruntime": lambda: torch.from_numpy(session.run(None, arrays)[0]),
            "openvino": lambda: torch.from_numpy(compiled(arrays)[0]),
        }

    run_benchmark(f"runtimes-{model}-512", contender, build_calls, tolerance=0.1, seconds=6, images=1)


@pytest.mark.parametrize("contender", ["python", "command"])
@pytest.mark.parametrize("count", [1, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", MODEL_BUILDERS)
def test_files(run_benchmark, tmp_path, model, count, contender):
    """From JPEG files, at 128 px and a quarter of the width. The command also starts Python and writes PNG files."""

    def build_calls():
        save_model(tmp_path / MODEL_FILE, MODEL_BUILDERS[model](128, 1 / 4)[0])
        (directory := tmp_path / DOMAINS[0]).mkdir()
        files, photo = (
            [directory / f"{index}.jpg" for index in range(count)],
            load_demo_photos()["chelsea"].resize((256, 256)),
        )
        for file in files:
            photo.save(file)
        command = [sys.executable, "-m", "engine.translate", tmp_path, "--source", directory, "--reference", files[0]]
        return {
            "python": lambda: load(tmp_path).translate(files, files[0]),
            "command": lambda: subprocess.run([*command, "--out", tmp_path / "out"], check=True, capture_output=True),
        }

    run_benchmark(f"translate-files-{model}-{count}", contender, build_calls, tolerance=None, images=count)
