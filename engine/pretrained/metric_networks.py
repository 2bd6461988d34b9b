"""The pretrained networks of the metrics. They run in float32, and none is a fallback for another."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from pytorch_fid.inception import FID_WEIGHTS_URL, InceptionV3
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize

from allaprima.engine.errors import UsageError
from allaprima.engine.pretrained import INCEPTION_NAMES, LPIPS_BACKBONES
from allaprima.engine.pretrained.state_dicts import load_state_dict_file
from allaprima.engine.pretrained.vgg import get_vgg_file, read_vgg_file
from allaprima.engine.pretrained.weights import WeightsFile, load_hub_weights, load_weights
from allaprima.models.resnet import IMAGENET_MEAN, IMAGENET_STD

INCEPTION_REPOSITORY = "timm/inception_v3.tv_in1k"
DINOV2_REPOSITORY = "timm/vit_small_patch14_dinov2.lvd142m"
ALEXNET_WEIGHTS = WeightsFile("AlexNet", torchvision.models.AlexNet_Weights.IMAGENET1K_V1.url)


class TorchvisionInception(nn.Module):
    """StarGAN v2's feature extractor: torchvision's ImageNet classifier without `transform_input`."""

    network = "Inception-v3, torchvision's ImageNet weights"
    resizing = "299 px, antialiased bilinear"

    def __init__(self) -> None:
        super().__init__()
        weights = load_hub_weights(self.network, INCEPTION_REPOSITORY)
        with torch.device("meta"):
            self.backbone = torchvision.models.Inception3(aux_logits=False, init_weights=False)
        self.backbone.load_state_dict({name: weights[name] for name in self.backbone.state_dict()}, assign=True)
        self.backbone.fc = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        x = images.float()
        for size in ((x.shape[2], 299), (299, 299)):  # Pillow resizes rows, then columns, and rounds after each pass
            x = (F.interpolate(x, size, mode="bilinear", antialias=True) + 0.5).floor()
        return self.backbone(normalize(x / 255, IMAGENET_MEAN, IMAGENET_STD))


class StandardInception(nn.Module):
    """The feature extractor of the original FID, which CoCosNet and CFFT-GAN use."""

    network = "Inception-v3, pytorch-fid's 2015-12-05 weights"
    resizing = "299 px, bilinear"

    def __init__(self) -> None:
        super().__init__()
        file = WeightsFile(self.network, FID_WEIGHTS_URL)  # pytorch-fid reads it from `torch_hub_path`
        self.backbone = load_weights(file, lambda _: InceptionV3(), flag="--inception torchvision")

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images / 255)[0].flatten(1)


class Dinov2(nn.Module):
    """The class token of DINOv2's smallest model, which was trained without ImageNet's labels."""

    network = "DINOv2 ViT-S/14"

    def __init__(self, input_size: int) -> None:
        from timm.models import vision_transformer  # takes seconds to import

        super().__init__()
        self.input_size, self.resizing = input_size, f"{input_size} px, antialiased bicubic"
        weights = load_hub_weights(self.network, DINOV2_REPOSITORY)
        with torch.device("meta"):
            self.backbone = vision_transformer.vit_small_patch14_dinov2(img_size=input_size, num_classes=0)
        # The filter resamples the position embedding to `input_size`.
        self.backbone.load_state_dict(vision_transformer.checkpoint_filter_fn(weights, self.backbone), assign=True)

    def forward(self, images: Tensor) -> Tensor:
        x = F.interpolate(images / 255, (self.input_size, self.input_size), mode="bicubic", antialias=True)
        return self.backbone(normalize(x.clamp(0, 1), IMAGENET_MEAN, IMAGENET_STD))


class Lpips(nn.Module):
    """An embedding whose squared Euclidean distance is LPIPS, so k images take k passes instead of k·(k − 1)."""

    def __init__(self, backbone: str) -> None:
        super().__init__()
        self.network = f"LPIPS 0.1 on {'AlexNet' if backbone == 'alex' else 'VGG-16'}"
        self.output_layers = (1, 4, 7, 9, 11) if backbone == "alex" else (3, 8, 15, 22, 29)
        with torch.device("meta"):
            layers = (torchvision.models.alexnet if backbone == "alex" else torchvision.models.vgg16)().features
        self.features = layers[: self.output_layers[-1] + 1]
        weights = self._load_backbone_weights(backbone)
        self.load_state_dict({name: weights[name] for name in self.state_dict()}, assign=True)
        # Locate the channel weights without importing torchmetrics, which takes seconds.
        path = distribution("torchmetrics").locate_file(f"torchmetrics/functional/image/lpips_models/{backbone}.pth")
        heads = load_state_dict_file(Path(str(path)))
        self.channel_scales = nn.ParameterList(heads[f"lin{index}.model.1.weight"].sqrt() for index in range(5))

    @staticmethod
    def _load_backbone_weights(backbone: str) -> dict[str, Tensor]:
        if backbone == "vgg":
            return load_weights(get_vgg_file("vgg16"), read_vgg_file)
        return load_weights(ALEXNET_WEIGHTS, load_state_dict_file, flag="--lpips vgg")

    def forward(self, images: Tensor) -> list[Tensor]:
        x = normalize(images / 255, IMAGENET_MEAN, IMAGENET_STD)  # equals LPIPS's shift and scale of [−1, 1]
        embeddings: list[Tensor] = []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self.output_layers:
                norm = ((x.square().sum(1, keepdim=True) + 1e-10) * x.shape[2] * x.shape[3]).sqrt()
                embeddings.append(x * self.channel_scales[len(embeddings)] / norm)
        return embeddings

    def compute_distance(self, x: Tensor, y: Tensor) -> Tensor:
        """Return LPIPS between `x[i]` and `y[i]` for each i."""
        return torch.stack([(a - b).square().sum((1, 2, 3)) for a, b in zip(self(x), self(y), strict=True)]).sum(0)

    def compute_diversity(self, images: Tensor) -> Tensor:
        """Return the mean LPIPS over all pairs of `images`, which is twice the unbiased variance of the embeddings."""
        return 2 * torch.stack([embedding.var(0).sum() for embedding in self(images)]).sum()


# Cached on the CPU, so that periodic evaluation neither reloads the networks nor holds GPU memory.
@cache
def load_inception(name: str) -> nn.Module:
    if name not in INCEPTION_NAMES:
        raise UsageError(f"unknown Inception {name!r}; choose from {', '.join(INCEPTION_NAMES)}")
    return (TorchvisionInception() if name == "torchvision" else StandardInception()).eval().requires_grad_(False)


@cache
def load_dinov2(image_size: int) -> nn.Module:
    """Images that fit in 112 px use that input size, which loses no detail and costs a quarter of 224 px."""
    return Dinov2(112 if image_size <= 112 else 224).eval().requires_grad_(False)


@cache
def load_lpips(backbone: str) -> Lpips:
    if backbone not in LPIPS_BACKBONES:
        raise UsageError(f"unknown LPIPS backbone {backbone!r}; choose from {', '.join(LPIPS_BACKBONES)}")
    return Lpips(backbone).eval().requires_grad_(False)
