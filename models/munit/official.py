"""Weights in the layout of NVlabs/MUNIT's checkpoints, renamed for these networks.

Biases that an instance norm cancels, and the norms' unused buffers, are dropped. A missing tensor raises KeyError.
"""

from collections.abc import Mapping

from torch import Tensor

from allaprima.models.munit.networks import BLOCK_COUNT, SCALE_COUNT

StateDict = Mapping[str, Tensor]


def convert_official_weights(
    generators: Mapping[str, StateDict], discriminators: Mapping[str, StateDict]
) -> dict[str, Tensor]:
    """Return tensors keyed `model.…` and `discriminator.…`, from state dicts that are keyed `a` and `b`."""
    parts = {f"model.{domain}": _convert_generator(state) for domain, state in generators.items()}
    parts |= {f"discriminator.{domain}": _convert_discriminator(state) for domain, state in discriminators.items()}
    return {f"{prefix}.{name}": tensor for prefix, part in parts.items() for name, tensor in part.items()}


def _convert_generator(state: StateDict) -> dict[str, Tensor]:
    unbiased = _name_convs("encoder", "enc_content.model", 3)
    for new, old in (("encoder", "enc_content.model.3"), ("decoder", "dec.model.0")):
        for block in range(BLOCK_COUNT):
            unbiased |= {f"{new}.blocks.{block}.conv{i + 1}": f"{old}.model.{block}.model.{i}.conv" for i in range(2)}
    biased = _name_convs("style_encoder", "enc_style.model", 5)
    biased |= {"style_encoder.head": "enc_style.model.6", "decoder.to_rgb": "dec.model.5.conv"}
    biased |= {f"decoder.mlp.{index}": f"mlp.model.{index}.fc" for index in range(3)}
    biased |= {f"decoder.convs.{index}": f"dec.model.{2 * index + 2}.conv" for index in range(2)}
    norms = {f"decoder.norms.{index}": f"dec.model.{2 * index + 2}.norm" for index in range(2)}
    result = _rename_layers(state, unbiased, "weight") | _rename_layers(state, biased, "weight", "bias")
    result["style_encoder.head.weight"] = result["style_encoder.head.weight"].flatten(1)
    return result | _rename_layers(state, norms, "gamma", "beta")


def _convert_discriminator(state: StateDict) -> dict[str, Tensor]:
    layers: dict[str, str] = {}
    for scale in range(SCALE_COUNT):
        layers |= _name_convs(f"scales.{scale}", f"cnns.{scale}", 4) | {f"scales.{scale}.head": f"cnns.{scale}.4"}
    return _rename_layers(state, layers, "weight", "bias")


def _name_convs(new: str, old: str, count: int) -> dict[str, str]:
    """Map the names of a stem and the `count - 1` convolutions after it to their official names."""
    names = ["stem", *(f"convs.{index}" for index in range(count - 1))]
    return {f"{new}.{name}": f"{old}.{index}.conv" for index, name in enumerate(names)}


def _rename_layers(state: StateDict, layers: Mapping[str, str], *kinds: str) -> dict[str, Tensor]:
    return {f"{new}.{kind}": state[f"{old}.{kind}"] for new, old in layers.items() for kind in kinds}
