"""Converts wide-gamut and HDR values to sRGB. HEIC and video files describe them with the code points of H.273."""

import functools

import numpy as np
from PIL import Image, ImageFilter

BT709, BT2020, DISPLAY_P3 = 1, 9, 12  # color primaries
PQ, HLG = 16, 18  # transfer characteristics

_CHROMATICITIES = {  # (x, y) of red, green and blue
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    DISPLAY_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_D65 = (0.3127, 0.3290)
_WHITE_NITS, _PEAK_NITS = 203, 1000  # HDR's reference white, and the luminance that maps to sRGB's white
_KNEE = 0.5  # tone mapping leaves linear values below this fraction of the reference white unchanged
_LUT_SIZE = 65


def convert_color_space(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Convert an RGB image to sRGB. Other primaries and SDR transfer functions are close enough to count as sRGB's."""
    primaries = primaries if primaries in _CHROMATICITIES else BT709
    return image if primaries == BT709 and transfer not in (PQ, HLG) else image.filter(_build_lut(primaries, transfer))


@functools.lru_cache(maxsize=4)
def _build_lut(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    signal = np.indices((_LUT_SIZE,) * 3).reshape(3, -1)[::-1].T / (_LUT_SIZE - 1)  # red varies fastest
    to_xyz = _compute_xyz_matrix(primaries)
    linear = _decode_transfer(signal, transfer, to_xyz[1]) @ np.linalg.solve(_compute_xyz_matrix(BT709), to_xyz).T
    if transfer in (PQ, HLG):
        linear = _compress_highlights(linear)
    linear = linear.clip(0, 1)
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_LUT_SIZE, encoded.astype(np.float32))


def _compute_xyz_matrix(primaries: int) -> np.ndarray:
    """Return the matrix from linear RGB to CIE XYZ."""
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*_CHROMATICITIES[primaries], _D65)]).T
    return columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])


def _decode_transfer(signal: np.ndarray, transfer: int, luminance_weights: np.ndarray) -> np.ndarray:
    """Return (N, 3) linear display light, where 1 is the reference white. The HDR formulas are BT.2100's."""
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        return ratio ** (1 / 0.1593017578125) * 10_000 / _WHITE_NITS
    if transfer == HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return scene * (scene @ luminance_weights)[:, None] ** 0.2 * _PEAK_NITS / _WHITE_NITS
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _compress_highlights(linear: np.ndarray) -> np.ndarray:
    """Map [`_KNEE`, peak] to [`_KNEE`, 1] in each channel, with a continuous slope."""
    curvature = 1 / (1 - _KNEE) - 1 / (_PEAK_NITS / _WHITE_NITS - _KNEE)
    excess = (linear - _KNEE).clip(0)
    return linear.clip(max=_KNEE) + excess / (1 + curvature * excess)
