"""Weights in the layout of clovaai/stargan-v2's AFHQ checkpoints, rearranged for these networks."""

from collections.abc import Mapping

import torch
from torch import Tensor

StateDict = Mapping[str, Tensor]


def convert_official_weights(networks: Mapping[str, StateDict]) -> dict[str, Tensor]:
    """Return tensors keyed `model.…` and, if `networks` has a discriminator, `discriminator.…`.

    Biases that an instance norm cancels are dropped. A missing tensor raises KeyError.
    """
    generator, mapping, style = (networks[name] for name in ("generator", "mapping_network", "style_encoder"))
    parts = {
        "model.encoder": _convert_encoder(generator),
        "model.decoder": _convert_decoder(generator),
        "model.mapping": _convert_mapping(mapping),
        "model.style_encoder": _convert_trunk(style, "shared") | _stack_domains(style, "head", "unshared.{}"),
    }
    if discriminator := networks.get("discriminator"):
        head = _rename_layer(discriminator, "head", f"main.{_list_indices(discriminator, 'main')[-1]}")
        parts["discriminator"] = _convert_trunk(discriminator, "main") | head
    return {f"{prefix}.{name}": tensor for prefix, part in parts.items() for name, tensor in part.items()}


def _convert_encoder(state: StateDict) -> dict[str, Tensor]:
    blocks = {key: x for key, x in _rename_prefix(state, "blocks", "encode").items() if "conv1.bias" not in key}
    return _rename_layer(state, "stem", "from_rgb") | blocks


def _convert_decoder(state: StateDict) -> dict[str, Tensor]:
    blocks = _rename_prefix(state, "blocks", "decode")
    result = {key: value for key, value in blocks.items() if ".conv" in key and key.endswith("weight")}
    norms = [f"decode.{block}.norm{norm}.fc" for block in _list_indices(state, "decode") for norm in (1, 2)]
    for kind in ("weight", "bias"):
        result[f"modulation.{kind}"] = torch.cat([state[f"{norm}.{kind}"] for norm in norms])
    return result | _rename_layer(state, "norm", "to_rgb.0") | _rename_layer(state, "to_rgb", "to_rgb.2")


def _convert_mapping(state: StateDict) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    for index, name in enumerate(("unshared.0", "unshared.1", "unshared.2", "head")):
        result |= _rename_layer(state, f"shared.{index}", f"shared.{2 * index}")
        result |= _stack_domains(state, name, f"unshared.{{}}.{2 * index}")
    return result


def _convert_trunk(state: StateDict, prefix: str) -> dict[str, Tensor]:
    blocks = [index for index in _list_indices(state, prefix) if f"{prefix}.{index}.conv1.weight" in state]
    result = _rename_layer(state, "trunk.stem", f"{prefix}.0")
    result |= _rename_layer(state, "trunk.top", f"{prefix}.{len(blocks) + 2}")
    for index in blocks:
        result |= _rename_prefix(state, f"trunk.blocks.{index - 1}", f"{prefix}.{index}")
    return result


def _rename_layer(state: StateDict, new: str, old: str) -> dict[str, Tensor]:
    return {f"{new}.{kind}": state[f"{old}.{kind}"] for kind in ("weight", "bias")}


def _stack_domains(state: StateDict, new: str, pattern: str) -> dict[str, Tensor]:
    layers = [_rename_layer(state, new, pattern.format(domain)) for domain in _list_indices(state, "unshared")]
    return {key: torch.stack([layer[key] for layer in layers]) for key in layers[0]}


def _rename_prefix(state: StateDict, new: str, old: str) -> dict[str, Tensor]:
    return {new + key.removeprefix(old): value for key, value in state.items() if key.startswith(f"{old}.")}


def _list_indices(state: StateDict, prefix: str) -> list[int]:
    indices = sorted({int(key.split(".")[1]) for key in state if key.startswith(f"{prefix}.")})
    if not indices:
        raise KeyError(prefix)
    return indices
