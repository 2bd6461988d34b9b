"""Weights in the layout of clovaai/stargan-v2's AFHQ checkpoints, rearranged for these networks."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from allaprima.models.official import check_no_keys_remain

StateDict = dict[str, Tensor]  # the converters remove each tensor that they read

_CANCELED_BIASES = re.compile(r"encode\.\d+\.conv1\.bias|decode\.\d+\.conv[12]\.bias")


def convert_official_weights(networks: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Return tensors keyed `model.…` and, if `networks` has a discriminator, `discriminator.…`.

    Biases that an instance norm cancels are dropped. A missing tensor raises KeyError, and an unread one ValueError.
    The tensors in residual blocks keep their names, which `load_state_dict` validates.
    """
    states = {name: dict(state) for name, state in networks.items()}
    states["generator"] = {key: x for key, x in states["generator"].items() if not _CANCELED_BIASES.fullmatch(key)}
    generator, mapping, style = (states[name] for name in ("generator", "mapping_network", "style_encoder"))
    parts = {
        "model.encoder": _pop_layer(generator, "stem", "from_rgb") | _pop_prefix(generator, "blocks", "encode"),
        "model.decoder": _convert_decoder(generator),
        "model.mapping": _convert_mapping(mapping),
        "model.style_encoder": _convert_trunk(style, "shared") | _pop_domains(style, "head", "unshared.{}"),
    }
    if discriminator := states.get("discriminator"):
        head = _pop_layer(discriminator, "head", f"main.{_list_indices(discriminator, 'main')[-1]}")
        parts["discriminator"] = _convert_trunk(discriminator, "main") | head
    for name, state in states.items():
        check_no_keys_remain(name, state.keys())
    return {f"{prefix}.{name}": tensor for prefix, part in parts.items() for name, tensor in part.items()}


def _convert_decoder(state: StateDict) -> dict[str, Tensor]:
    norms = [f"decode.{block}.norm{norm}.fc" for block in _list_indices(state, "decode") for norm in (1, 2)]
    result = {f"modulation.{kind}": torch.cat([state.pop(f"{x}.{kind}") for x in norms]) for kind in ("weight", "bias")}
    result |= _pop_prefix(state, "blocks", "decode")
    return result | _pop_layer(state, "norm", "to_rgb.0") | _pop_layer(state, "to_rgb", "to_rgb.2")


def _convert_mapping(state: StateDict) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    for index, name in enumerate(("unshared.0", "unshared.1", "unshared.2", "head")):
        result |= _pop_layer(state, f"shared.{index}", f"shared.{2 * index}")
        result |= _pop_domains(state, name, f"unshared.{{}}.{2 * index}")
    return result


def _convert_trunk(state: StateDict, prefix: str) -> dict[str, Tensor]:
    blocks = [index for index in _list_indices(state, prefix) if f"{prefix}.{index}.conv1.weight" in state]
    result = _pop_layer(state, "trunk.stem", f"{prefix}.0")
    result |= _pop_layer(state, "trunk.top", f"{prefix}.{len(blocks) + 2}")
    for index in blocks:
        result |= _pop_prefix(state, f"trunk.blocks.{index - 1}", f"{prefix}.{index}")
    return result


def _pop_layer(state: StateDict, new: str, old: str) -> dict[str, Tensor]:
    return {f"{new}.{kind}": state.pop(f"{old}.{kind}") for kind in ("weight", "bias")}


def _pop_domains(state: StateDict, new: str, pattern: str) -> dict[str, Tensor]:
    layers = [_pop_layer(state, new, pattern.format(domain)) for domain in _list_indices(state, "unshared")]
    return {key: torch.stack([layer[key] for layer in layers]) for key in layers[0]}


def _pop_prefix(state: StateDict, new: str, old: str) -> dict[str, Tensor]:
    return {new + key.removeprefix(old): state.pop(key) for key in list(state) if key.startswith(f"{old}.")}


def _list_indices(state: StateDict, prefix: str) -> list[int]:
    indices = sorted({int(key.split(".")[1]) for key in state if key.startswith(f"{prefix}.")})
    if not indices:
        raise KeyError(prefix)
    return indices
