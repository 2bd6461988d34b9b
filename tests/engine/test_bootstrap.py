"""Bootstrap intervals, against explicit resampling and against the spread over independent samples."""

import statistics

import pytest
import torch

from allaprima.engine.metrics.bootstrap import add_interval, average_estimates, draw_source_counts, estimate_mean
from allaprima.engine.metrics.distances import compute_fid, compute_kid
from allaprima.engine.metrics.leakage import compute_leakage
from allaprima.engine.metrics.probe import compute_domain_shift, compute_translation_score
from allaprima.engine.metrics.realism import compute_realism
from allaprima.engine.storage.results import MetricResult

METRICS = {
    "fid": compute_fid,
    "kid": compute_kid,
    "realism": lambda real, generated: compute_realism(real, generated).realism,
    "precision": lambda real, generated: compute_realism(real, generated).precision,
    "domain_shift": lambda real, generated: compute_domain_shift(generated, -real[0] / 3, real[0] / 3),
}


def get_interval(value):
    fields = {"lower_is_better": True, "styles": "", "generated": 0, "network": "", "resizing": ""}
    result = add_interval(MetricResult(metric="kid", value=value, **fields))
    assert type(result.value) is float and result.value == value
    return result.low, result.high


@pytest.mark.parametrize("name", METRICS)
def test_replicates_have_the_spread_of_independent_samples(name):
    """The three outputs of a source are almost equal, so resampling outputs would give a spread √3 times too small."""
    torch.manual_seed(0)
    real = torch.randn(60, 6, dtype=torch.float64)
    estimates = [
        METRICS[name](real, 1.3 * torch.randn(60, 1, 6) + 0.05 * torch.randn(60, 3, 6) + 0.5) for _ in range(150)
    ]
    actual = torch.stack([estimate.values[1:].std() for estimate in estimates]).mean()
    assert float(actual) == pytest.approx(statistics.stdev(estimates), rel=0.2)


def test_kid_replicate_is_the_estimate_without_pairs_of_one_source():
    real, generated = torch.randn(7, 4, dtype=torch.float64), torch.randn(12, 4, dtype=torch.float64)
    indices = torch.arange(12).repeat_interleave(draw_source_counts(12)[5].long())
    expected = compute_kid(real, generated[indices], indices[:, None])
    assert compute_kid(real, generated).values[5] == pytest.approx(expected, rel=1e-9)


def test_leakage_has_intervals_that_reach_the_translation_score():
    sources, outputs = torch.rand(12, 3, 32, 32) * 255, torch.rand(12, 3, 3, 32, 32) * 100
    scores = compute_leakage(sources, sources[:3], outputs + sources[:, None] / 2)
    for score in (
        scores.structure,
        scores.leakage,
        compute_translation_score(estimate_mean(torch.rand(12)), scores.leakage),
    ):
        low, high = get_interval(score)
        assert 0 <= low < score < high <= 1


def test_interval_of_a_mean_is_the_normal_one():
    scores = torch.randn(400, generator=torch.Generator().manual_seed(0))
    low, high = get_interval(estimate_mean(scores))
    assert high - low == pytest.approx(2 * 1.96 * float(scores.std()) / 20, rel=0.1)


def test_mean_over_pairs_resamples_their_common_sources_together():
    scores = torch.randn(20)
    assert get_interval(average_estimates([estimate_mean(scores), estimate_mean(-scores)])) == (0, 0)


def test_few_sources_and_plain_numbers_have_no_interval():
    many, few = estimate_mean(torch.randn(10)), estimate_mean(torch.randn(9, 5))
    assert get_interval(many) != (None, None)
    assert {get_interval(x) for x in (few, 1.5, average_estimates([many, few]))} == {(None, None)}
