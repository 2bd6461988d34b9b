"""Skeletons in OpenPose's layout and colors, from torchvision's Keypoint R-CNN."""

import colorsys
from collections.abc import Mapping, Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.models.detection import KeypointRCNN_ResNet50_FPN_Weights, keypointrcnn_resnet50_fpn

from allaprima.engine.extractors.base import Extractor
from allaprima.engine.pretrained.weights import WeightsFile, load_weights

COCO_WEIGHTS = KeypointRCNN_ResNet50_FPN_Weights.COCO_V1
WEIGHTS = WeightsFile("Keypoint R-CNN", COCO_WEIGHTS.url, "fc266e95")  # torchvision publishes only this prefix
MIN_PERSON_SCORE = 0.9
MIN_KEYPOINT_LOGIT = 2.0  # the network also returns a position for each keypoint that is occluded or outside the image
MIN_KEYPOINT_COUNT = 4  # OpenPose's minimum for a person
MAX_PERSON_COUNT = 20
NETWORK_SIZE = 640  # the smallest shorter side at which the network was trained
OPENPOSE_KEYPOINTS = (
    "nose",
    "neck",
    *(f"{side}_{joint}" for side in ("right", "left") for joint in ("shoulder", "elbow", "wrist")),
    *(f"{side}_{joint}" for side in ("right", "left") for joint in ("hip", "knee", "ankle")),
    *(f"{side}_{part}" for part in ("eye", "ear") for side in ("right", "left")),
)
# Pairs of keypoint indices in OpenPose's order, which selects their colors: shoulders, arms, legs and head.
LIMBS = (
    *((1, 2), (1, 5), (2, 3), (3, 4), (5, 6), (6, 7)),
    *((1, 8), (8, 9), (9, 10), (1, 11), (11, 12), (12, 13)),
    *((1, 0), (0, 14), (14, 16), (0, 15), (15, 17)),
)
LIMB_BRIGHTNESS = 0.6
KEYPOINT_RADIUS = 4 / 512  # as a fraction of the shorter side


class PoseExtractor(Extractor):
    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device)
        options = {"box_score_thresh": MIN_PERSON_SCORE, "box_detections_per_img": MAX_PERSON_COUNT}
        network = load_weights(  # torchvision reads the file from `torch_hub_path`
            WEIGHTS, lambda _: keypointrcnn_resnet50_fpn(weights=COCO_WEIGHTS, min_size=NETWORK_SIZE, **options)
        )
        self.network = network.eval().to(device)

    def draw_batch(self, images: Sequence[Image.Image], output_size: tuple[int, int]) -> list[Image.Image | None]:
        detections = self.network(list(self.stack_images(images) / 255))
        return [draw_skeletons(detection, images[0].size, output_size) for detection in detections]


def draw_skeletons(
    detection: Mapping[str, Tensor], input_size: tuple[int, int], output_size: tuple[int, int]
) -> Image.Image | None:
    """Draw the people in one output of Keypoint R-CNN. Return None if none has `MIN_KEYPOINT_COUNT` keypoints."""
    people = map(_convert_keypoints, detection["keypoints"][..., :2].tolist(), detection["keypoints_scores"].tolist())
    if not (visible := [person for person in people if len(person) >= MIN_KEYPOINT_COUNT]):
        return None
    image = Image.new("RGB", input_size)
    canvas, radius = ImageDraw.Draw(image), round(KEYPOINT_RADIUS * min(input_size))
    for person in reversed(visible):  # the most confident person is drawn last
        for index, limb in enumerate(LIMBS):
            if person.keys() >= set(limb):
                canvas.line([person[end] for end in limb], _get_color(index, LIMB_BRIGHTNESS), width=2 * radius - 1)
        for index, point in person.items():
            canvas.circle(point, radius, _get_color(index, 1))
    return image.resize(output_size, Image.Resampling.BICUBIC)


def _convert_keypoints(positions: list[list[float]], logits: list[float]) -> dict[int, tuple[float, float]]:
    """Return the visible COCO keypoints by OpenPose's index, with the neck at the midpoint of the shoulders."""
    rows = zip(COCO_WEIGHTS.meta["keypoint_names"], positions, logits, strict=True)
    points = {name: (x, y) for name, (x, y), logit in rows if logit > MIN_KEYPOINT_LOGIT}
    if (left := points.get("left_shoulder")) and (right := points.get("right_shoulder")):
        points["neck"] = (left[0] + right[0]) / 2, (left[1] + right[1]) / 2
    return {index: points[name] for index, name in enumerate(OPENPOSE_KEYPOINTS) if name in points}


def _get_color(index: int, brightness: float) -> tuple[int, ...]:
    """OpenPose's colors are evenly spaced hues."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(index / len(OPENPOSE_KEYPOINTS), 1, brightness))
