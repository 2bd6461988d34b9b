"""Bootstrap over sources: the outputs of one source are resampled together, and the real images are fixed."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from allaprima.engine.storage.results import MetricResult

REPLICATE_COUNT = 1000
MIN_SOURCE_COUNT = 10  # with fewer, percentile intervals are far too narrow
QUANTILES = (0.025, 0.975)


class Estimate(float):
    """A metric's value. `values` has that value and then its bootstrap replicates, if there are any."""

    values: Tensor

    @classmethod
    def from_values(cls, values: Tensor) -> Self:
        estimate = cls(values[0])
        estimate.values = values.double().cpu()
        return estimate


def draw_source_counts(source_count: int) -> Tensor:
    """Return how often each source occurs in the sample itself (row 0) and in each replicate (the other rows).

    The seed is fixed, so that all metrics of the same sources can be combined replicate by replicate.
    """
    shape = REPLICATE_COUNT * (source_count >= MIN_SOURCE_COUNT), source_count
    indices = torch.randint(source_count, shape, generator=torch.Generator().manual_seed(0))
    ones = torch.ones(1, source_count, dtype=torch.float64)
    return torch.cat([ones, ones.new_zeros(shape).scatter_add_(1, indices, ones.expand(shape))])


def resample_mean(scores: Tensor) -> Tensor:
    """Return the mean of the (sources, …) `scores` over their first axis, for each row of `draw_source_counts`."""
    return torch.tensordot(draw_source_counts(len(scores)), scores.double().cpu(), 1) / len(scores)


def estimate_mean(scores: Tensor) -> Estimate:
    """Return the mean of `scores`, which is (sources,) or (sources, outputs)."""
    return Estimate.from_values(resample_mean(scores.double().reshape(len(scores), -1).mean(1)))


def stack_estimates(estimates: Iterable[float]) -> Tensor:
    """Return one row of `Estimate.values` for each of `estimates`, without replicates unless all have them."""
    rows = [x.values if isinstance(x, Estimate) else torch.tensor([x], dtype=torch.float64) for x in estimates]
    length = min(map(len, rows))
    return torch.stack([row[:length] for row in rows])


def average_estimates(estimates: Iterable[float]) -> Estimate:
    return Estimate.from_values(stack_estimates(estimates).mean(0))


def add_interval(result: MetricResult) -> MetricResult:
    """Replace an `Estimate` in `result` by its value and its 95% percentile interval."""
    replicates, result = stack_estimates([result.value])[0, 1:], replace(result, value=float(result.value))
    if not len(replicates):
        return result
    low, high = replicates.nanquantile(replicates.new_tensor(QUANTILES)).tolist()
    return replace(result, low=low, high=high)
