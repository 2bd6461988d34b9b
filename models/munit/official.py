"""Weights in the layout of NVlabs/MUNIT's checkpoints, renamed for these networks.

Biases that an instance norm cancels, and the norms' unused buffers, are dropped. A missing tensor raises KeyError,
and any other tensor ValueError.
"""

from collections.abc import Mapping

from torch import Tensor

from allaprima.models.munit.networks import BLOCK_COUNT, SCALE_COUNT
from allaprima.models.official import check_no_keys_remain

StateDict = Mapping[str, Tensor]

_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def convert_official_weights(
    generators: Mapping[str, StateDict], discriminators: Mapping[str, StateDict]
) -> dict[str, Tensor]:
    """Return tensors keyed `model.…` and `discriminator.…`, from state dicts that are keyed `a` and `b`."""
    parts = {f"model.{domain}": _convert_generator(dict(state)) for domain, state in generators.items()}
    parts |= {f"discriminator.{domain}": _convert_discriminator(dict(x)) for domain, x in discriminators.items()}
    return {f"{prefix}.{name}": tensor for prefix, part in parts.items() for name, tensor in part.items()}


def _convert_generator(state: dict[str, Tensor]) -> dict[str, Tensor]:
    unbiased = _name_convs("encoder", "enc_content.model", 3)
    for new, old in (("encoder", "enc_content.model.3"), ("decoder", "dec.model.0")):
        for block in range(BLOCK_COUNT):
            unbiased |= {f"{new}.blocks.{block}.conv{i + 1}": f"{old}.model.{block}.model.{i}.conv" for i in range(2)}
    biased = _name_convs("style_encoder", "enc_style.model", 5)
    biased |= {"style_encoder.head": "enc_style.model.6", "decoder.to_rgb": "dec.model.5.conv"}
    biased |= {f"decoder.mlp.{index}": f"mlp.model.{index}.fc" for index in range(3)}
    biased |= {f"decoder.convs.{index}": f"dec.model.{2 * index + 2}.conv" for index in range(2)}
    norms = {f"decoder.norms.{index}": f"dec.model.{2 * index + 2}.norm" for index in range(2)}
    result = _pop_layers(state, unbiased, "weight") | _pop_layers(state, biased, "weight", "bias")
    result["style_encoder.head.weight"] = result["style_encoder.head.weight"].flatten(1)
    result |= _pop_layers(state, norms, "gamma", "beta")
    unused = {f"{conv}.bias" for conv in unbiased.values()}
    unused |= {f"{conv.removesuffix('conv')}norm.{name}" for conv in unbiased.values() for name in _NORM_BUFFERS}
    check_no_keys_remain("the generator", state.keys() - unused)
    return result


def _convert_discriminator(state: dict[str, Tensor]) -> dict[str, Tensor]:
    layers: dict[str, str] = {}
    for scale in range(SCALE_COUNT):
        layers |= _name_convs(f"scales.{scale}", f"cnns.{scale}", 4) | {f"scales.{scale}.head": f"cnns.{scale}.4"}
    result = _pop_layers(state, layers, "weight", "bias")
    check_no_keys_remain("the discriminator", state.keys())
    return result


def _name_convs(new: str, old: str, count: int) -> dict[str, str]:
    """Map the names of a stem and the `count - 1` convolutions after it to their official names."""
    names = ["stem", *(f"convs.{index}" for index in range(count - 1))]
    return {f"{new}.{name}": f"{old}.{index}.conv" for index, name in enumerate(names)}


def _pop_layers(state: dict[str, Tensor], layers: Mapping[str, str], *kinds: str) -> dict[str, Tensor]:
    return {f"{new}.{kind}": state.pop(f"{old}.{kind}") for new, old in layers.items() for kind in kinds}
