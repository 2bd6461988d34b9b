"""Precision, recall and the realism score."""

import pytest
import torch

from allaprima.engine.metrics import realism
from allaprima.engine.metrics.realism import compute_realism


@pytest.fixture
def real():
    torch.manual_seed(0)
    return torch.randn(100, 8, dtype=torch.float64)


def test_scores_equal_their_definitions(real, monkeypatch):
    monkeypatch.setattr(realism, "BLOCK_ROWS", 16)
    generated = torch.randn(30, 2, 8, dtype=torch.float64) + 0.7

    def list_spheres(centers):
        return [(x, sorted(float(x.dist(y)) for y in centers)[3]) for x in centers]

    def measure_coverage(points, centers):
        spheres = list_spheres(centers)
        return sum(any(x.dist(center) <= radius for center, radius in spheres) for x in points) / len(points)

    median = sorted(radius for _, radius in list_spheres(real))[49]
    small_spheres = [(center, radius) for center, radius in list_spheres(real) if radius <= median]
    ratios = [max(radius / float(x.dist(center)) for center, radius in small_spheres) for x in generated.flatten(0, 1)]
    expected = (
        sum(min(ratio, 2) for ratio in ratios) / 60,
        measure_coverage(generated.flatten(0, 1), real),
        measure_coverage(real, generated[:, 0]),
    )
    assert tuple(compute_realism(real, generated)) == pytest.approx(expected)


def test_realism_ranks_outputs_whose_precision_is_zero(real):
    scores = [compute_realism(real, torch.randn(50, 1, 8) + offset) for offset in (0, 4, 8)]
    assert scores[0].precision > 0.7 and scores[1].precision == scores[2].precision == 0
    assert scores[0].realism == pytest.approx(1, abs=0.1) and scores[0].realism > scores[1].realism > scores[2].realism


def test_collapsed_outputs_have_precision_without_recall(real):
    scores = compute_realism(real, 0.01 * torch.randn(50, 1, 8))
    assert (scores.precision, scores.recall) == (1, 0)


def test_copies_and_duplicates_score_finitely(real):
    assert compute_realism(real, real[:, None]).realism <= 2
    assert tuple(compute_realism(torch.ones(5, 8), torch.ones(2, 1, 8))) == (2, 1, 1)


def test_recall_interval_surrounds_the_value(real):
    recall = compute_realism(real, 0.6 * torch.randn(40, 1, 8)).recall
    assert recall.values.quantile(0.1) < recall < recall.values.quantile(0.9)
