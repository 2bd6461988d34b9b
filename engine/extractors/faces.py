"""Face edges and head poses, from dlib's face detector and its 68 landmarks."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import dlib
import numpy as np
import torch
from PIL import Image, ImageDraw

from allaprima.engine.data.augment import normalize_pixels
from allaprima.engine.data.edges import detect_edges
from allaprima.engine.extractors.base import Extractor
from allaprima.engine.extractors.head import draw_heads, fit_head_pose
from allaprima.engine.pretrained.weights import WeightsFile, load_weights

WEIGHTS = WeightsFile(
    "dlib's face landmarks",
    "https://github.com/davisking/dlib-models/raw/master/shape_predictor_68_face_landmarks.dat.bz2",
    "fbdc2cb80eb9aa7a758672cbfdda32ba6300efe9b6e6c7a299ff7e736b11b92f",
    Path("/usr/share/dlib/shape_predictor_68_face_landmarks.dat"),
)
# Landmark indices of the jaw, the eyebrows, the nose's bridge and base, the eyes, and the outer and inner lips.
POLYLINES = (
    *([*range(start, stop)] for start, stop in ((0, 17), (17, 22), (22, 27), (27, 31), (31, 36))),
    *([*range(start, stop), start] for start, stop in ((36, 42), (42, 48), (48, 60), (60, 68))),
)
FACE_OUTLINE = [*range(17), *range(26, 16, -1), 0]  # the jaw, then the eyebrows


class FaceExtractor(Extractor):
    """Detects landmarks on the CPU, one image at a time."""

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device)
        self.predictor = load_weights(WEIGHTS, lambda path: dlib.shape_predictor(str(path)))
        self.detector = dlib.get_frontal_face_detector()

    def detect_landmarks(self, image: Image.Image) -> list[np.ndarray]:
        """Return the (68, 2) pixel coordinates of each face, the smallest face first."""
        pixels = np.array(image)
        # The detector's window is 80 px. Upsampling finds faces of half that size, at four times the cost.
        boxes = sorted(self.detector(pixels, 0) or self.detector(pixels, 1), key=lambda box: box.area())
        return [np.array([(point.x, point.y) for point in self.predictor(pixels, box).parts()]) for box in boxes]

    def draw_batch(self, images: Sequence[Image.Image], output_size: tuple[int, int]) -> list[Image.Image | None]:
        scale = np.divide(output_size, images[0].size)
        faces = ([(points + 0.5) * scale - 0.5 for points in self.detect_landmarks(image)] for image in images)
        return [self.draw_faces(image, x, output_size) if x else None for image, x in zip(images, faces, strict=True)]

    @abstractmethod
    def draw_faces(self, image: Image.Image, faces: list[np.ndarray], output_size: tuple[int, int]) -> Image.Image:
        """Draw the landmarks `faces`, which are in the output's pixel coordinates."""


class FaceEdgeExtractor(FaceExtractor):
    """Draws joined landmarks, and Canny edges outside the faces, white on black."""

    def draw_faces(self, image: Image.Image, faces: list[np.ndarray], output_size: tuple[int, int]) -> Image.Image:
        pixels = self.stack_images([image.resize(output_size, Image.Resampling.BICUBIC)])
        edges = Image.fromarray((detect_edges(normalize_pixels(pixels))[0, 0] * 255).byte().cpu().numpy())
        canvas, line_width = ImageDraw.Draw(edges), max(1, round(self.size / 256))
        for points in faces:
            outline = points[FACE_OUTLINE].round().ravel().tolist()
            # The margin removes the Canny edges of the jaw and the eyebrows, which would double their lines.
            margin = round(0.04 * np.ptp(points, axis=0).max())
            canvas.polygon(outline, fill=0)
            canvas.line(outline, fill=0, width=2 * margin + 1, joint="curve")
            for indices in POLYLINES:
                canvas.line(points[indices].round().ravel().tolist(), fill=255, width=line_width, joint="curve")
        return edges.convert("RGB")


class HeadPoseExtractor(FaceExtractor):
    """Draws a generic head with the position, size and orientation of each face."""

    def draw_faces(self, image: Image.Image, faces: list[np.ndarray], output_size: tuple[int, int]) -> Image.Image:
        return draw_heads([fit_head_pose(points) for points in faces], output_size)
