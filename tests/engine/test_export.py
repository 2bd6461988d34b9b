import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from allaprima.engine.errors import UsageError
from allaprima.engine.export import main
from allaprima.engine.inference import load
from tests.engine.runs import DOMAINS, EDGES, MASK, PICTURE, write_cfft_run, write_munit_run, write_stargan_run
from tests.seeded import create_image, create_normal

slow = pytest.mark.slow


def export_and_load(run, *flags):
    file = run / "onnx" / "model.onnx"
    main([str(run), "--out", str(file), *flags])
    stored = onnx.load(file)
    onnx.checker.check_model(stored)
    assert {node.domain for node in stored.graph.node} == {""} and not stored.functions
    assert b"allaprima/models" not in file.read_bytes() and list(file.parent.iterdir()) == [file]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options), load(run, device="cpu", precision="fp32")


def assert_onnx_matches(session, inputs, expected):
    assert expected.std() > 0.05
    for batch in (1, 3):
        (actual,) = session.run(["image"], {name: value[:batch].numpy() for name, value in inputs.items()})
        np.testing.assert_allclose(actual, expected[:batch], atol=1e-3, rtol=0)


@pytest.mark.parametrize("sampled", [False, pytest.param(True, marks=slow)])
def test_onnx_runtime_matches_bottleneck(tmp_path, sampled):
    session, model = export_and_load(write_stargan_run(tmp_path), *["--sampled"] * sampled)
    source, reference = (create_image(name, (3, 3, 32, 32)).float() for name in ("source", "reference"))
    domain, latent = torch.tensor([2, 0, 1]), create_normal("latent", (3, 16)).float()
    if sampled:
        style, styles = {"latent": latent}, model.network.mapping(latent, domain)
    else:
        style = {"reference": reference}
        styles = torch.cat([model.styles(reference[i], domain=DOMAINS[domain[i]]) for i in range(3)])
    assert_onnx_matches(session, {"source": source, **style, "domain": domain}, next(model.render([source], [styles])))
    assert json.loads(session.get_modelmeta().custom_metadata_map["allaprima"])["domains"] == DOMAINS


@slow
@pytest.mark.parametrize("sampled", [False, True])
def test_onnx_runtime_matches_munit(tmp_path, sampled):
    session, model = export_and_load(write_munit_run(tmp_path), *["--sampled"] * sampled)
    source, reference = (create_image(name, (3, 3, 64, 64)).float() for name in ("source", "reference"))
    domain, latent = torch.tensor([1, 0, 1]), create_normal("latent", (3, 8)).float()
    if sampled:
        style, styles = {"latent": latent}, torch.cat([latent, domain[:, None]], 1)
    else:
        style = {"reference": reference}
        styles = torch.cat([model.styles(reference[i], domain=DOMAINS[domain[i]]) for i in range(3)])
    assert_onnx_matches(session, {"source": source, **style, "domain": domain}, next(model.render([source], [styles])))


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ([PICTURE], {}),
        pytest.param([MASK, PICTURE], {"size": 128, "hiformer": ["1x1", "64x1"]}, marks=slow),
        ([EDGES], {"fusion": "correlation"}),
        pytest.param([EDGES], {"fusion": "adain", "size": 256, "features": 32}, marks=slow),
    ],
)
def test_onnx_runtime_matches_cfft(tmp_path, content, settings):
    session, model = export_and_load(write_cfft_run(tmp_path, *content, **settings))
    inputs = {each.name: create_image(each.name, (3, *each.shape[1:])).float() for each in session.get_inputs()}
    if content[0] != PICTURE:  # masks and edges are in [0, 1]
        inputs["source"] = inputs["source"].abs()
    source, *conditions, reference = inputs.values()
    assert_onnx_matches(session, inputs, model.translate(source, reference, conditions=conditions))


def test_invalid_export_arguments_raise_usage_error(tmp_path):
    run = write_cfft_run(tmp_path, EDGES)
    with pytest.raises(UsageError, match=r"ends in \.onnx"):
        main([str(run), "--out", str(run / "model.safetensors")])
    with pytest.raises(UsageError, match="cannot sample"):
        main([str(run), "--out", str(run / "a.onnx"), "--sampled"])
