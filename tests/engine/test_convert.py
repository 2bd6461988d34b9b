import json
from pathlib import Path

import numpy as np
import pytest
import torch

from allaprima.engine.convert import main
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load
from allaprima.engine.settings import resolve_settings
from allaprima.engine.storage.model import load_model
from allaprima.engine.training.loop import train
from bench.baselines import stargan as textbook
from tests.engine.runs import create_photo, save_image
from tests.seeded import create_image, create_weight

NAMES = ["cat", "dog", "wild"]


def convert(checkpoint, out, domains=NAMES):
    main([str(checkpoint), "--domains", *domains, "--out", str(out)])


def small_checkpoint(generator_size=32):
    networks = {
        "generator": textbook.Generator(generator_size, 1 / 16),
        "mapping_network": textbook.MappingNetwork(3, 1 / 16),
        "style_encoder": textbook.StyleEncoder(32, 3, 1 / 16),
        "discriminator": textbook.Discriminator(32, 3, 1 / 16),
    }
    return get_state_dicts(networks)


def test_official_checkpoint_matches_reference_outputs(tmp_path):
    parity = json.loads((Path(__file__).parents[1] / "parity" / "stargan2_64.json").read_text())
    checkpoint = {
        network: {key: create_weight(f"{network}.{key}", shape).float() for key, shape in shapes.items()}
        for network, shapes in parity["shapes"].items()
        if network != "discriminator"
    }
    torch.save(checkpoint, tmp_path / "100000_nets_ema.ckpt", _use_new_zipfile_serialization=False)  # as PyTorch 1.4
    convert(tmp_path / "100000_nets_ema.ckpt", tmp_path / "run")

    model = load(tmp_path / "run", device="cpu", precision="fp32")
    sources, references = (create_image(name, [2, 3, 64, 64]) for name in ("source", "reference"))
    outputs = torch.stack([model.translate(sources[i], references[i], domain=d) for i, d in enumerate(["dog", "cat"])])
    np.testing.assert_allclose(
        outputs[:, :, ::21, ::21].flatten(), np.clip(parity["before"]["image"], -1, 1), atol=1e-4
    )
    assert (model.size, model.step, model.settings.model) == (64, 100_000, "stargan2")


def test_converted_checkpoint_initializes_training(tmp_path):
    checkpoint = small_checkpoint()
    torch.save(
        {name: {f"module.{k}": v for k, v in state.items()} for name, state in checkpoint.items()}, tmp_path / "c"
    )
    convert(tmp_path / "c", tmp_path / "run")
    assert (tmp_path / "run" / "discriminator.safetensors").exists()
    for number, name in enumerate(NAMES):
        save_image(create_photo(number), tmp_path / "data" / name / "a.png")
    directories = {"data": tmp_path / "data", "init": tmp_path / "run", "out": tmp_path / "tuned"}
    train(resolve_settings(model="stargan2", size=32, width=1 / 16, batch=1, steps=1, device="cpu", **directories))
    tuned = load_model(tmp_path / "tuned").network.encoder.stem.weight
    assert 0 < (tuned - checkpoint["generator"]["from_rgb.weight"]).abs().max() < 1e-3


def remove_key(checkpoint, network, key):
    del checkpoint[network][key]
    return checkpoint


def set_tensor(network, key, *shape):
    checkpoint = small_checkpoint()
    checkpoint.setdefault(network, {})[key] = torch.ones(shape)
    return checkpoint


def resize_codes(latent_dim, style_dim):
    """Return the networks of the official code's `--latent_dim` and `--style_dim`."""
    networks = textbook.build_networks(32, 3, 1 / 16)
    for name, layer in list(networks.named_modules()):
        if name == "mapping_network.shared.0":
            networks.set_submodule(name, torch.nn.Linear(latent_dim, layer.out_features))
        elif name.endswith(".fc"):
            networks.set_submodule(name, torch.nn.Linear(style_dim, layer.out_features))
        elif isinstance(layer, torch.nn.Linear) and layer.out_features == 64:
            networks.set_submodule(name, torch.nn.Linear(layer.in_features, style_dim))
    return networks.requires_grad_(False)


def get_state_dicts(networks):
    return {name: network.state_dict() for name, network in networks.items()}


def test_shorter_codes_give_the_same_outputs(tmp_path):
    networks = resize_codes(latent_dim=5, style_dim=12)
    torch.save(get_state_dicts(networks), tmp_path / "c.ckpt")
    convert(tmp_path / "c.ckpt", tmp_path / "run")
    model, domain = load_model(tmp_path / "run").network, torch.tensor([1])
    image, latent = create_image("x", (1, 3, 32, 32)).float(), create_image("z", (1, 16)).float()
    for style, expected_style in (
        (model.mapping(latent, domain), networks.mapping_network(latent[:, :5], domain)),
        (model.style_encoder(image, domain), networks.style_encoder(image, domain)),
    ):
        torch.testing.assert_close(model(image, style), networks.generator(image, expected_style), rtol=0, atol=1e-4)


def insert_nan(checkpoint):
    checkpoint["generator"]["from_rgb.bias"][0] = torch.nan
    return checkpoint


@pytest.mark.parametrize(
    ("make", "domains", "message"),
    [
        (lambda: small_checkpoint(generator_size=64), NAMES, "CelebA-HQ layout.*landmark"),
        (small_checkpoint, NAMES[:2], "has 3 domains, but --domains names 2"),
        (small_checkpoint, ["a", "b", "a"], "distinct names"),
        (lambda: {"generator": {"state": {}, "param_groups": []}}, NAMES, "no weights of a generator"),
        (lambda: remove_key(small_checkpoint(), "generator", "to_rgb.2.bias"), NAMES, "lacks 'to_rgb.2.bias'"),
        (lambda: remove_key(small_checkpoint(), "generator", "encode.0.conv2.weight"), NAMES, "conv2.weight"),
        (lambda: insert_nan(small_checkpoint()), NAMES, "not finite"),
        (lambda: set_tensor("generator", "attention.weight", 4), NAMES, "unexpected keys: attention.weight"),
        (lambda: set_tensor("generator", "decode.0.noise.weight", 4), NAMES, "blocks.0.noise.weight"),
        (lambda: set_tensor("mapping_network", "shared.8.weight", 32, 32), NAMES, "unexpected keys: shared.8.weight"),
        (lambda: set_tensor("style_encoder", "unshared.0.scale", 64), NAMES, "unexpected keys: unshared.0.scale"),
        (lambda: set_tensor("generator_ema", "from_rgb.bias", 32), NAMES, "generator_ema has unexpected keys"),
        (lambda: set_tensor("discriminator", "main.1.conv1.weight_u", 32), NAMES, "conv1.weight_u"),
        (lambda: set_tensor("discriminator", "main.0.weight", 8, 3, 3, 3), NAMES, "size mismatch for trunk.stem"),
        (lambda: get_state_dicts(resize_codes(16, 128)), NAMES, "--style_dim 128, and the limit is 64"),
        (lambda: get_state_dicts(resize_codes(32, 64)), NAMES, "--latent_dim 32, and the limit is 16"),
    ],
)
def test_unsupported_checkpoints_raise_usage_error(tmp_path, make, domains, message):
    torch.save(make(), tmp_path / "c.ckpt")
    with pytest.raises(UsageError, match=message):
        convert(tmp_path / "c.ckpt", tmp_path / "run", domains)
    assert not (tmp_path / "run").exists()


def test_corrupt_file_unsafe_pickle_and_nonempty_output_are_rejected(tmp_path):
    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"generator": Code()}, tmp_path / "code.ckpt")
    torch.save(small_checkpoint(), tmp_path / "good.ckpt")
    (tmp_path / "cut.ckpt").write_bytes((tmp_path / "good.ckpt").read_bytes()[:5000])
    for name in ("code.ckpt", "cut.ckpt"):
        with pytest.raises(UsageError, match=f"{name} is damaged, or contains more than tensors"):
            convert(tmp_path / name, tmp_path / "run")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UsageError, match="not an empty directory"):
        convert(tmp_path / "good.ckpt", tmp_path)
