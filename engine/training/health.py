"""Detects failed training from a sample grid."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from allaprima.engine.storage.grids import SampleGrid

WARMUP_STEPS = 200  # earlier outputs of a healthy run can meet any of the conditions below
MIN_STD = 0.02  # within an image, whose range is 2
MAX_SATURATED_FRACTION = 0.9  # of values at −1 or 1, which line drawings and white backgrounds approach
MIN_REFERENCE_DISTANCE = 0.05
MIN_SENSITIVITY = 0.1
MAX_REFERENCE_LAYOUT = 0.15


def check_sample_health(grid: SampleGrid, step: int) -> dict[str, Any]:
    """Return the log entries for `grid`: statistics of its outputs relative to its real references, and warnings."""
    outputs, references = grid.outputs.float().clamp(-1, 1), grid.references.float()
    std, real_std = (float(images.std((-2, -1)).mean()) for images in (outputs, references))
    saturated, real_saturated = (float((images.abs() > 0.99).float().mean()) for images in (outputs, references))
    distance = float((outputs - references).abs().mean())
    # The sensitivity to an input is the outputs' variation along its axis, relative to the variation of real images.
    # It is undefined where that input does not vary, as with a single validation image.
    real_variation = _compute_variation(references, 0)
    sensitivities = {
        name: _compute_variation(outputs, dim) / real_variation
        for dim, (name, inputs) in enumerate({"content": grid.sources.float(), "reference": references}.items())
        if min(real_variation, _compute_variation(inputs, 0)) > 1e-4
    }
    reference_layout = _compute_reference_layout(outputs, references)
    is_blank = std < min(MIN_STD, real_std / 2)
    is_saturated = saturated > min(max(MAX_SATURATED_FRACTION, (1 + real_saturated) / 2), real_saturated + 0.5)
    conditions = {
        "The outputs are blank.": is_blank,
        "The outputs are saturated.": is_saturated,
        "The outputs copy their reference.": distance < min(MIN_REFERENCE_DISTANCE, real_std / 4),
        "The outputs copy the reference's layout.": reference_layout > MAX_REFERENCE_LAYOUT,
    } | {f"The outputs ignore the {name}.": value < MIN_SENSITIVITY for name, value in sensitivities.items()}
    return {
        "sample/spread": std,
        "sample/saturated": saturated,
        "sample/reference_distance": distance,
        "sample/reference_layout": reference_layout,
        **{f"sample/{name}_sensitivity": value for name, value in sensitivities.items()},
        "warnings": [warning for warning, is_met in conditions.items() if is_met and step >= WARMUP_STEPS],
    }


def _compute_variation(images: Tensor, dim: int) -> float:
    return float(images.var(dim, correction=0).mean().sqrt())


def _compute_reference_layout(outputs: Tensor, references: Tensor) -> float:
    """Return the correlation of an output's detail with its own reference, minus that with the other references.

    The subtraction removes layout that all images share, such as that of aligned faces, and layout that comes from the
    source.
    """
    output_detail = _extract_detail(outputs.flatten(0, 1)).unflatten(0, outputs.shape[:2]).mean(0)
    correlations = output_detail @ _extract_detail(references).T
    count = len(references)
    return float((correlations.diagonal().mean() - correlations.mean()) * count / max(1, count - 1))


def _extract_detail(images: Tensor) -> Tensor:
    """Return the high-pass luminance at 32 px as unit vectors, or as shorter ones where the detail is invisible."""
    luminance = F.adaptive_avg_pool2d(images.mean(1, keepdim=True), 32)
    detail = luminance - F.avg_pool2d(luminance, 7, 1, 3, count_include_pad=False)
    return F.normalize(detail.flatten(1), dim=1, eps=32 * MIN_STD)
