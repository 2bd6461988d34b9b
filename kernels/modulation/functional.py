"""`spade_modulation`: argument validation and backend selection."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import BackendChoice, get_autocast_dtype, register_selector, select_backend
from ..self_check import SelfCheckCase, register_cases
from ..validation import check_choice, check_feature_map, check_positive_integer, check_tensor
from . import fallback, ops, reference

MIN_MACS = {"cuda": 2**30, "cpu": 2**27}  # multiply-accumulates of the branches at the condition's own size


class SpadeBranch(NamedTuple):
    """The parameters of one SPADE norm's three 3×3 convolutions."""

    hidden_weight: Tensor
    hidden_bias: Tensor
    gamma_weight: Tensor
    gamma_bias: Tensor
    beta_weight: Tensor | None = None
    beta_bias: Tensor | None = None

    def concat_output_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of one convolution whose output channels are gamma and then beta."""
        if self.beta_weight is None or self.beta_bias is None:
            return self.gamma_weight, self.gamma_bias
        return torch.cat([self.gamma_weight, self.beta_weight]), torch.cat([self.gamma_bias, self.beta_bias])


def _should_use_summed_taps(condition: Tensor, branches: Sequence[SpadeBranch], factor: int) -> bool:
    """Return whether the saved arithmetic outweighs the additional calls, which would also take minutes to export."""
    if factor == 1 or torch.compiler.is_exporting():
        return False
    weight_count = sum(branch.hidden_weight.numel() + 2 * branch.gamma_weight.numel() for branch in branches)
    return condition.numel() // condition.shape[1] * weight_count >= MIN_MACS["cuda" if condition.is_cuda else "cpu"]


def _select_backend(
    condition: Tensor, branches: Sequence[SpadeBranch], factor: int, padding_mode: str, backend: str
) -> BackendChoice:
    operator = "spade_modulation"
    check_feature_map(operator, "condition", condition)
    check_positive_integer(operator, "factor", factor)
    check_choice(operator, "padding_mode", padding_mode, ("zeros", "reflect"))
    if not branches:
        raise ValueError(f"{operator}: branches is empty")
    size = branches[0].hidden_weight.shape[-1] | 1 if factor == 1 else 3
    for index, branch in enumerate(branches):
        hidden, channels = branch.hidden_weight.shape[0], branch.gamma_weight.shape[0]
        shapes = [(hidden, condition.shape[1], size, size), (hidden,), (channels, hidden, size, size), (channels,)]
        if branch.beta_weight is not None or branch.beta_bias is not None:
            shapes += shapes[2:]
        for field, value, shape in zip(SpadeBranch._fields, branch, shapes, strict=False):
            check_tensor(operator, f"branches[{index}].{field}", value, shape, condition)
    reason = "at factor 1 the branches are ordinary convolutions" if factor == 1 else ""
    if backend == "auto" and not _should_use_summed_taps(condition, branches, factor):
        reason = reason or "ordinary convolutions are used for small conditions and for export"
    return select_backend(operator, backend, condition.device, get_autocast_dtype(condition), unsupported_reason=reason)


@register_selector(_select_backend)
def spade_modulation(
    condition: Tensor,
    branches: Sequence[SpadeBranch],
    *,
    factor: int = 1,
    padding_mode: str = "zeros",
    packed: bool = False,
    backend: str = "auto",
) -> list[tuple[Tensor, Tensor | None]]:
    """Return each branch's `gamma` and `beta` for `condition` upsampled by `factor`, as `spade(factor=factor)` expects.

    A branch is a 3×3 convolution, a ReLU, and one 3×3 convolution each for `gamma` and `beta`, all padded according to
    `padding_mode` (`"zeros"` or `"reflect"`). The branches, usually one block's norms, run their first convolutions as
    one. At factor 1, the kernel size may be any odd number.

    `condition` is `(N, K, h, w)`. The outputs are `(N, C, h * r, w * r)` with `r = min(factor, 5)`: the distinct values
    of each cell. They follow autocast as convolutions do, are channels-last if `factor > 1`, and are differentiable to
    any order.

    With `packed`, each pair is `(cat([gamma, beta], 1), None)` for `spade(packed=True)`, which saves a copy of the
    gradients in the backward pass.
    """
    path: Any = ops
    if _select_backend(condition, branches, factor, padding_mode, backend).backend == "torch":
        path = fallback if _should_use_summed_taps(condition, branches, factor) else reference
    hidden_conv = torch.cat([b.hidden_weight for b in branches]), torch.cat([b.hidden_bias for b in branches])
    output_convs = [branch.concat_output_parameters() for branch in branches]
    condition = condition.to(get_autocast_dtype(condition))
    outputs = path.compute_branches(condition, hidden_conv, output_convs, factor, padding_mode == "reflect")
    if factor > 1 and not torch.compiler.is_exporting():
        outputs = [y.contiguous(memory_format=torch.channels_last) for y in outputs]
    pairs = zip(outputs, branches, strict=True)
    return [(y, None) if packed or branch.beta_weight is None else y.chunk(2, 1) for y, branch in pairs]


def _pack_arguments(condition: Tensor, **parameters: Tensor) -> dict[str, Any]:
    return {"condition": condition, "branches": [SpadeBranch(**parameters)]}


def _round_hidden_inputs(condition: Tensor, hidden_weight: Tensor, hidden_bias: Tensor, **_: Tensor) -> None:
    """Make every hidden value an exact half-integer, so that rounding cannot move one across the ReLU's threshold."""
    for tensor in (condition, hidden_weight, hidden_bias):
        tensor.round_()
    hidden_bias += 0.5


for _options in ({"factor": 8, "padding_mode": "reflect"}, {"factor": 4}):
    _shapes = {"condition": (2, 16, 2, 4), "hidden_weight": (16, 16, 3, 3), "hidden_bias": (16,)}
    _shapes |= {"gamma_weight": (16, 16, 3, 3), "gamma_bias": (16,)}
    register_cases(SelfCheckCase(spade_modulation, _shapes, _options, True, _round_hidden_inputs, _pack_arguments))
