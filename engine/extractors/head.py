"""Fits a generic head to face landmarks under scaled orthographic projection, and renders it.

Head coordinates are in millimeters from the head's center. For a frontal face, x points right in the image, y down and
z away from the camera.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

# Approximate adult positions, by index among the 68 landmarks. The chin and the lips move with speech, and are omitted.
TEMPLATE = {
    0: (-73, 5, 0),  # the jaw's ends, beside the ears
    16: (73, 5, 0),
    27: (0, -6, -82),  # the nose's root, tip and base
    30: (0, 34, -102),
    33: (0, 48, -88),
    36: (-45, 0, -63),  # the eyes' corners
    39: (-18, 1, -70),
    42: (18, 1, -70),
    45: (45, 0, -63),
    48: (-27, 70, -73),  # the mouth's corners
    54: (27, 70, -73),
}
SEMI_AXES = np.array([75, 115, 90])  # of the rendered ellipsoid
LINE_HALF_WIDTH = 0.04  # on the unit sphere


class HeadPose(NamedTuple):
    rotation: np.ndarray  # (3, 3), from head to camera coordinates
    scale: float  # pixels per millimeter
    center: np.ndarray  # (x, y) in pixels


def fit_head_pose(landmarks: np.ndarray) -> HeadPose:
    """Fit an affine projection of `TEMPLATE` to (68, 2) `landmarks`, and return the nearest scaled rotation."""
    template, points = np.array(list(TEMPLATE.values()), float), landmarks[list(TEMPLATE)]
    projection = np.linalg.lstsq(template - template.mean(0), points - points.mean(0))[0].T
    left, singular_values, right = np.linalg.svd(projection, full_matrices=False)
    rows, scale = left @ right, float(singular_values.mean())
    return HeadPose(np.vstack([rows, np.cross(*rows)]), scale, points.mean(0) - scale * rows @ template.mean(0))


def draw_heads(poses: Sequence[HeadPose], size: tuple[int, int]) -> Image.Image:
    """Render ellipsoids on black, colored by head coordinates, with white lines along the midline and at eye level.

    The colors depend on |x|, so that a flipped image equals the image of the flipped photo, as augmentation assumes.
    """
    canvas = np.zeros((size[1], size[0], 3), np.uint8)
    pixels = np.stack(np.meshgrid(np.arange(size[0]), np.arange(size[1])), -1)
    for rotation, scale, center in poses:
        # Intersect each pixel's ray with the unit sphere, in head coordinates divided by the semi-axes.
        origins = (pixels - center) / scale @ (rotation[:2] / SEMI_AXES)
        direction = rotation[2] / SEMI_AXES / np.linalg.norm(rotation[2] / SEMI_AXES)
        nearest = origins - (origins @ direction)[..., None] * direction
        depth_squared = 1 - (nearest**2).sum(-1)
        is_hit = depth_squared > 0
        x, y, z = (nearest[is_hit] - np.sqrt(depth_squared[is_hit])[:, None] * direction).T
        colors = np.stack([abs(x), (1 + y) / 2, (1 - z) / 2], -1)
        colors[np.minimum(abs(x), abs(y)) < LINE_HALF_WIDTH] = 1
        canvas[is_hit] = (255 * colors).round()
    return Image.fromarray(canvas)
