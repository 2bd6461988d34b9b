"""A generated data set whose content (shape and pose) and style (colors and texture) are known and independent."""

from colorsys import hsv_to_rgb
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

START_HUES = {"cool": 0.45, "warm": 0.9}  # each domain's hues span 0.25 from this value
IMAGE_COUNTS = {"train": 512, "val": 16}
VERTEX_COUNTS = (3, 4, 5, 32)


def render_shape(content_seed: int, style_seed: int, domain: str, size: int) -> Image.Image:
    """Render the shape and pose of `content_seed` with the colors and texture of `style_seed`."""
    kind, x, y, radius, rotation = np.random.default_rng([0, content_seed]).random(5)
    hue, saturation, background, stripe_contrast = np.random.default_rng([1, style_seed]).random(4)
    mask_size = 4 * size  # supersampled for antialiasing
    mask = Image.new("L", (mask_size, mask_size))
    circle = (0.35 + 0.3 * x) * mask_size, (0.35 + 0.3 * y) * mask_size, (0.22 + 0.12 * radius) * mask_size
    vertex_count = VERTEX_COUNTS[int(kind * len(VERTEX_COUNTS))]
    ImageDraw.Draw(mask).regular_polygon(circle, vertex_count, int(360 * rotation), fill=255)
    alpha = np.asarray(mask.reduce(4))[..., None] / 255

    wave = np.sin(2 * np.pi * 8 * (np.arange(size) + 0.5) / size)
    brightness = 1 - 0.25 * stripe_contrast * (1 + (wave[:, None, None] if domain == "cool" else wave[None, :, None]))
    color = np.array(hsv_to_rgb((START_HUES[domain] + hue / 4) % 1, 0.4 + 0.6 * saturation, 1)) * brightness
    return Image.fromarray((255 * (alpha * color + (1 - alpha) * 0.4 * background)).round().astype(np.uint8))


def write_dataset(output_directory: Path, size: int) -> Path:
    """Write `<split>/<domain>/<seed>.png`, each with a unique seed, under `output_directory` and return their root."""
    root, seed = output_directory / "data" / f"shapes-{size}", 0
    for split, count in IMAGE_COUNTS.items():
        for domain in START_HUES:
            (root / split / domain).mkdir(parents=True, exist_ok=True)
            for _ in range(count):
                render_shape(seed, seed, domain, size).save(root / split / domain / f"{seed}.png")
                seed += 1
    return root
