"""The photos that are shipped with the package."""

import hashlib
from pathlib import Path

from allaprima.engine.data import demo

# Stored demo runs were trained on these pixels, and stored `fast` runs were calibrated on them, in this order.
EXPECTED_DIGESTS = [
    ("chelsea", "416b729128bfb2c3"),
    ("coffee", "0ce2b51640b9c95f"),
    ("rocket", "3fb47bc912f5cb89"),
    ("hubble_deep_field", "9a3ea9548188f81e"),
    ("retina", "3670e389d0dae9f7"),
    ("brick", "3501e216fb0968c3"),
    ("grass", "c7ca5c984d6b5a27"),
    ("gravel", "e73bd88250cbfd7f"),
]


def test_photos_have_the_pixels_that_stored_runs_expect():
    photos = demo.load_demo_photos().items()
    assert [(name, hashlib.sha256(photo.tobytes()).hexdigest()[:16]) for name, photo in photos] == EXPECTED_DIGESTS


def test_every_photo_is_credited():
    credits_path = Path(demo.__file__).with_name("photos") / "CREDITS.md"
    uncredited = [path for path in credits_path.parent.iterdir() if f"`{path.name}`" not in credits_path.read_text()]
    assert uncredited == [credits_path]
