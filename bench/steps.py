"""Builds one training step per contender for each model, with identical weights and an identical batch."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import validate_settings
from allaprima.engine.training.trainer import Trainer
from allaprima.models.munit import official as munit_official
from allaprima.models.stargan.official import convert_official_weights
from bench.baselines import cfft, munit, stargan
from bench.baselines.config import BaselineConfig
from bench.baselines.vgg import Vgg, create_vgg_weights

Step = Callable[[], list[Tensor]]

PAPER_SETTINGS = {"learning_rate": 1e-4, "colour_weight": 0}  # of CFFT-GAN, which the baseline implements
DOMAINS = ["cat", "dog", "wild"]


def get_tuned_config(runtime: Runtime) -> BaselineConfig:
    """Return the fastest config for a training step. `test_baseline_options.py` changes one option at a time."""
    return BaselineConfig(
        autocast=runtime.dtype if runtime.dtype.itemsize == 2 else None,
        # oneDNN's float32 weight gradients are up to six times slower in channels-last.
        channels_last=runtime.device.type != "cpu" or runtime.dtype.itemsize == 2,
        fused_adam=True,
        rewrites=True,
        freeze_networks=True,
        transposed_r1=True,
        compile="default" if runtime.compiles else None,
        cuda_graph=runtime.device.type == "cuda",
    )


def build_bottleneck_steps(
    size: int, width: float, batch_size: int, runtime: Runtime, baselines: Mapping[str, BaselineConfig]
) -> dict[str, Step]:
    torch.manual_seed(0)
    networks = stargan.build_networks(size, len(DOMAINS), width).to(runtime.device)
    settings = validate_settings({"model": "bottleneck", "size": size, "width": width, "batch": batch_size})
    engine = Trainer(settings, {"domains": DOMAINS}, runtime)
    engine.networks.load_state_dict(
        convert_official_weights({name: network.state_dict() for name, network in networks.items()})
    )
    trainers = {name: stargan.Trainer(copy.deepcopy(networks), config) for name, config in baselines.items()}
    batch = _create_images(
        ("source", "reference", "reference2"), batch_size, size, runtime.device
    ) | engine.sample_noise(1)
    domains = torch.arange(batch_size, device=runtime.device)
    batch |= {"source_domain": domains % len(DOMAINS), "target_domain": (domains + 1) % len(DOMAINS)}
    # Adam's first step changes each weight by ±lr, with a sign that rounding can flip. So only terms that depend on no
    # updated weight are compared, except R1 and the fake logit, which 16-bit rounding changes by several percent in
    # PyTorch's own layers too. The tests compare every term in float64.
    compared_terms = [
        "discriminator_latent/real",
        *(f"generator_latent/{key}" for key in ("style", "diversity", "cycle", "penalty")),
    ]
    return {
        name: _create_step(trainer, batch, compared_terms) for name, trainer in ({"engine": engine} | trainers).items()
    }


def build_cfft_steps(
    size: int, width: float, batch_size: int, runtime: Runtime, baselines: Mapping[str, BaselineConfig]
) -> dict[str, Step]:
    weights, shape = create_vgg_weights(), {"size": size, "width": width}
    with tempfile.TemporaryDirectory() as directory:
        save_file(weights, vgg := Path(directory, "vgg.safetensors"))
        # At a small `init_gain` the first output is uniformly gray, so even a wrong network would agree.
        settings = validate_settings(
            {"model": "cfft", "batch": batch_size, "vgg": vgg, "init_gain": 1, **shape, **PAPER_SETTINGS}
        )
        engine: Any = Trainer(settings, {"content": [{"kind": "picture"}]}, runtime)
    model_config, gains = (
        cfft.ModelConfig(content_channels=(3,), color_skip=True, **shape),
        engine.recipe.vgg.gains.tolist(),
    )
    trainers = {
        name: cfft.Trainer(
            replace(model_config, rewrites=config.rewrites),
            Vgg(weights, gains),
            engine.networks.state_dict(),
            config,
        )
        for name, config in baselines.items()
    }
    torch.manual_seed(0)
    batch = _create_images(("photo", "exemplar", "content0"), batch_size, size, runtime.device)
    batch["is_pseudo"] = torch.ones(batch_size, device=runtime.device)
    # The mean logit is near zero, so its relative error is meaningless. The hinge terms cover it.
    compared_terms = [f"generator/{key}" for key in ("align", "match", "perceptual", "contextual")]
    compared_terms += ["discriminator/real", "discriminator/fake"]
    return {
        name: _create_step(trainer, batch, compared_terms) for name, trainer in ({"engine": engine} | trainers).items()
    }


def convert_munit_weights(networks: torch.nn.ModuleDict) -> dict[str, Tensor]:
    return munit_official.convert_official_weights(*(munit.get_checkpoint(networks, kind) for kind in ("gen", "dis")))


def build_munit_steps(
    size: int, width: float, batch_size: int, runtime: Runtime, baselines: Mapping[str, BaselineConfig]
) -> dict[str, Step]:
    torch.manual_seed(0)
    networks = munit.build_networks(width).to(runtime.device)
    settings = validate_settings({"model": "munit", "size": size, "width": width, "batch": batch_size})
    engine = Trainer(settings, {"domains": DOMAINS[:2]}, runtime)
    engine.networks.load_state_dict(convert_munit_weights(networks))
    trainers = {name: munit.Trainer(copy.deepcopy(networks), config) for name, config in baselines.items()}
    batch = _create_images(("image_a", "image_b"), batch_size, size, runtime.device) | engine.sample_noise(1)
    # The generator's adversarial term is left out, because it depends on updated weights.
    terms = "discriminator/adversarial", "generator/reconstruction", "generator/style", "generator/content"
    compared_terms = [f"{term}_{domain}" for term in terms for domain in "ab"]
    return {
        name: _create_step(trainer, batch, compared_terms) for name, trainer in ({"engine": engine} | trainers).items()
    }


STEP_BUILDERS = {"bottleneck": build_bottleneck_steps, "cfft": build_cfft_steps, "munit": build_munit_steps}


def _create_images(names: tuple[str, ...], batch_size: int, size: int, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.rand(batch_size, size, size, 3, device=device).movedim(3, 1) * 2 - 1 for name in names}


def _create_step(trainer: Any, batch: dict[str, Tensor], compared_terms: list[str]) -> Step:
    step_numbers = itertools.count(1)

    def run_step() -> list[Tensor]:
        terms = trainer.step(batch, next(step_numbers))
        return [terms[key] for key in compared_terms]

    return run_step
