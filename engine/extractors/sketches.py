"""HED edges (Xie and Tu, 2015): torchvision's VGG-16 with a side output after each block, and ControlNet's weights."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.models import vgg

from allaprima.engine.extractors.base import Extractor
from allaprima.engine.pretrained.state_dicts import load_state_dict_file
from allaprima.engine.pretrained.weights import HubFile, WeightsFile, load_weights

WEIGHTS = WeightsFile(
    "HED",
    HubFile("lllyasviel/Annotators", "ControlNetHED.pth", revision="982e7edaec38759d914a963c48c4726685de7d96"),
    "5ca93762ffd68a29fee1af9d495bf6aab80ae86f08905fb35472a083a4c7a8fa",
)


class SketchExtractor(Extractor):
    """Draws edge probabilities, white on black."""

    USES_DETECTION_SIZE = False

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device)
        weights = {key: x.float().to(device) for key, x in load_weights(WEIGHTS, load_state_dict_file).items()}

        def get_parameters(prefix: str) -> tuple[Tensor, Tensor]:
            return weights[f"{prefix}.weight"], weights[f"{prefix}.bias"]

        with torch.device("meta"):
            self.layers = vgg.make_layers(vgg.cfgs["D"])
        block, index = 1, 0
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d):
                layer.weight, layer.bias = map(nn.Parameter, get_parameters(f"block{block}.convs.{index}"))
                index += 1
            elif isinstance(layer, nn.MaxPool2d):
                block, index = block + 1, 0
        self.layers.to(memory_format=torch.channels_last)
        self.projections = [get_parameters(f"block{number}.projection") for number in range(1, block)]
        self.mean = weights["norm"]  # of RGB in [0, 255]

    def draw_batch(self, images: Sequence[Image.Image], output_size: tuple[int, int]) -> list[Image.Image]:
        x, projections, side_outputs = self.stack_images(images) - self.mean, iter(self.projections), []
        for layer in self.layers:
            if isinstance(layer, nn.MaxPool2d):
                side_outputs.append(F.interpolate(F.conv2d(x, *next(projections)), output_size[::-1], mode="bilinear"))
            x = layer(x)
        pixels = (torch.cat(side_outputs, 1).mean(1).sigmoid() * 255).round().byte().cpu().numpy()
        return [Image.fromarray(image).convert("RGB") for image in pixels]
