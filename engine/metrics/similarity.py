"""CFFT-GAN's semantic consistency and style similarity, computed from VGG features keyed by layer name."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INPUT_SIZE = 256
SEMANTIC_LAYERS = ("relu3_2", "relu4_2", "relu5_2")
STYLE_LAYERS = ("relu1_2", "relu2_2")


def extract_vgg_features(vgg: nn.Module, images: Tensor, size: int = INPUT_SIZE) -> dict[str, Tensor]:
    resized = F.interpolate(images / 127.5 - 1, (size, size), mode="bilinear", antialias=True)
    return dict(zip(STYLE_LAYERS + SEMANTIC_LAYERS, vgg(resized), strict=True))


def compute_semantic_score(output: Mapping[str, Tensor], target: Mapping[str, Tensor], masks: Tensor) -> Tensor:
    """Return, per image, the area-weighted cosine of the mean features in each of the one-hot (N, K, H, W) `masks`."""
    masks = torch.cat([masks.float(), 1 - masks.float().sum(1, keepdim=True)], 1)  # ignored pixels are one more region
    scores = []
    for layer in SEMANTIC_LAYERS:
        # Pooling the masks gives the same means as upsampling the features to the masks' size.
        weights = F.adaptive_avg_pool2d(masks, (output[layer].shape[2], output[layer].shape[3]))
        sums = [torch.einsum("nkhw,nchw->nkc", weights, features[layer]) for features in (output, target)]
        scores.append((F.cosine_similarity(sums[0], sums[1], dim=2) * weights.mean((2, 3))).sum(1))
    return torch.stack(scores).mean(0)


def compute_style_score(output: Mapping[str, Tensor], exemplar: Mapping[str, Tensor]) -> Tensor:
    """Return, per image, the cosine of the channel means, averaged over `STYLE_LAYERS`."""
    scores = [F.cosine_similarity(output[layer].mean((2, 3)), exemplar[layer].mean((2, 3))) for layer in STYLE_LAYERS]
    return torch.stack(scores).mean(0)
