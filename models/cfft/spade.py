"""The SPADE residual block of the generator and the encoders."""

from functools import partial

import torch
from torch import Tensor, nn

from allaprima.kernels import SpadeBranch, fused_conv2d, spade, spade_modulation
from allaprima.models.cfft.layers import Conv, pad_input_channels
from allaprima.models.layers import NEGATIVE_SLOPE

MAX_FULL_SIZE_FACTOR = 5  # up to this factor, `spade_modulation` returns γ and β at the output's size


class Modulation(nn.Module):
    """The weights that give one norm its γ and β. The block evaluates those of all its norms together."""

    def __init__(self, channels: int, condition_channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.mlp_shared = Conv(condition_channels, hidden_channels)
        self.mlp_gamma = Conv(hidden_channels, channels)
        self.mlp_beta = Conv(hidden_channels, channels)

    def create_branch(self, condition: Tensor, projection: Tensor | None = None) -> SpadeBranch:
        """With the matrix `projection`, the branch has a single output: γ, then `projection` times β."""
        shared, gamma, beta = self.mlp_shared, self.mlp_gamma, self.mlp_beta
        assert shared.bias is not None and gamma.bias is not None and beta.bias is not None
        hidden = pad_input_channels(shared.weight, condition), shared.bias
        if projection is None:
            return SpadeBranch(*hidden, gamma.weight, gamma.bias, beta.weight, beta.bias)
        taps = beta.weight.movedim(1, 3)
        weight = (projection @ taps.flatten(1)).unflatten(1, taps.shape[1:]).movedim(3, 1).to(taps.dtype)
        bias = (projection * beta.bias).sum(1)
        return SpadeBranch(*hidden, torch.cat([gamma.weight, weight]), torch.cat([gamma.bias, bias]))


class SpadeBlock(nn.Module):
    """Eq. 2, a leaky ReLU and a convolution, twice, plus a shortcut, on an input upsampled by `upsample`, 1 or 2."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        condition_channels: int,
        hidden_channels: int,
        spectral: bool,
        upsample: int = 1,
    ) -> None:
        super().__init__()
        middle_channels, self.upsample = min(in_channels, out_channels), upsample
        self.has_shortcut_conv = in_channels != out_channels
        self.norm_0 = Modulation(in_channels, condition_channels, hidden_channels)
        self.norm_1 = Modulation(middle_channels, condition_channels, hidden_channels)
        self.conv_0 = Conv(in_channels, middle_channels, reflect=True, spectral=spectral)
        self.conv_1 = Conv(middle_channels, out_channels, reflect=True, spectral=spectral)
        if self.has_shortcut_conv:
            self.norm_s = Modulation(in_channels, condition_channels, hidden_channels)
            self.conv_s = Conv(in_channels, out_channels, 1, bias=False, spectral=spectral)

    def forward(self, x: Tensor, condition: Tensor, factor: int = 1) -> Tensor:
        """The output is `factor` times as large as `condition`. Neither input is upsampled in memory."""
        branches = [self.norm_0.create_branch(condition), self.norm_1.create_branch(condition)]
        if self.has_shortcut_conv:
            # No activation follows the shortcut's norm, so its 1×1 convolution can be applied to the weights of β,
            # which halves β's channels. That is faster only where β has the output's size and is added directly.
            weight, projects_beta = self.conv_s.get_normalized_weight(), factor <= MAX_FULL_SIZE_FACTOR
            branches.append(self.norm_s.create_branch(condition, weight.flatten(1) if projects_beta else None))
        modulations = spade_modulation(condition, branches, factor=factor, padding_mode="reflect", packed=True)
        normalize, shortcut = partial(spade, factor=factor, packed=True), x
        if self.has_shortcut_conv:
            (gamma, beta), projected_beta = modulations[2], None
            if projects_beta:
                gamma, projected_beta = gamma.split([x.shape[1], len(weight)], 1)
            shortcut = normalize(x, gamma, beta, upsample=self.upsample, packed=not projects_beta)
            shortcut = fused_conv2d(shortcut, weight, residual=projected_beta)
        y = self.conv_0(normalize(x, *modulations[0], upsample=self.upsample, negative_slope=NEGATIVE_SLOPE))
        return self.conv_1(normalize(y, *modulations[1], negative_slope=NEGATIVE_SLOPE), residual=shortcut)
