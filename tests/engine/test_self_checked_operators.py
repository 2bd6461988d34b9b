"""A GPU run self-checks every operator that it runs on the Triton backend."""

from types import SimpleNamespace

import pytest
import torch

from allaprima.engine.inference import create_translator
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import resolve_settings
from allaprima.engine.training import setup
from allaprima.engine.training.trainer import Trainer
from allaprima.kernels import dispatch
from allaprima.kernels.self_check import CASES
from bench.counts import RUNTIME, simulate_gpu
from tests.engine.training import MODELS, TINY


class QueryRecorder(dict):
    """Replaces `disabled_kernels`, which `backend="auto"` queries before it selects Triton."""

    def get(self, key, default):
        self[key[0]] = True
        return default


@pytest.mark.parametrize("model", MODELS)
def test_training_and_translation_check_their_operators(monkeypatch, tmp_path, large_map_paths, model):
    settings, checked = resolve_settings(**TINY | MODELS[model], data=tmp_path), set()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(
        setup.kernels, "self_check", lambda _, dtypes, operators: checked.update(operators or CASES) or []
    )
    setup.prepare_device(SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16), settings)

    is_cfft = settings.model == "cfft"
    trainer = Trainer(settings, {"content": [{"kind": "picture"}]} if is_cfft else {"domains": ["a", "b"]}, RUNTIME)
    translator = create_translator(trainer.export_model(0), Runtime(torch.device("cpu"), torch.bfloat16))
    images = torch.zeros(2, 3, settings.size, settings.size).contiguous(memory_format=torch.channels_last)
    batch = dict.fromkeys(
        ["source", "reference", "reference2", "photo", "exemplar", "content0", "image_a", "image_b"], images
    )
    batch |= dict.fromkeys(["source_domain", "target_domain"], torch.arange(2)) | {"is_pseudo": torch.ones(2)}
    batch |= trainer.sample_noise(1)
    monkeypatch.setattr(dispatch, "disabled_kernels", selected := QueryRecorder())
    with simulate_gpu():
        trainer.step(batch, 1)
    assert {"FusedAdam", "fused_conv2d"} <= selected.keys() <= checked

    selected.clear()
    view = getattr(translator, "_views", [translator])[0]
    with simulate_gpu(), torch.no_grad(), view.runtime.autocast():
        view.decode(view.encode([images]), view.encode_style(images, *[] if is_cfft else [torch.arange(2)]))
    assert {"fused_conv2d"} <= selected.keys() <= translator.OPERATORS
