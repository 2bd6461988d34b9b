"""Generated files for the data tests."""

import numpy as np
from PIL import Image, ImageCms

from allaprima.engine.data import batches

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# sRGB with its red and blue primaries exchanged.
SWAPPED_PROFILE = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


def create_image(seed=0, width=32, height=32):
    """Return an image that is smooth enough for JPEG and has no flip or rotation symmetry."""
    control_points = np.random.default_rng(seed).integers(30, 226, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(control_points).resize((width, height), Image.Resampling.BILINEAR)


def create_constant_image(level, size=32):
    return Image.new("RGB", (size, size), (level,) * 3)


def save_image(image, path, *format, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, *format, **options)
    return path


def write_images(root, *names):
    for seed, name in enumerate(names):
        save_image(create_image(seed), root / name)
    return root


def load_batch(data, batch=4, step=1, seed=0, **options):
    (result,) = batches(data, seed=seed, batch=batch, steps=[step], **options)
    return result


def get_gray_levels(images):
    """Return the gray level of each constant image in a batch."""
    return ((images.mean((1, 2, 3)) + 1) * 127.5).round().long()
