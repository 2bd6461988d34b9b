import csv
import json
import statistics
import sys
import time

import pytest

from bench import card

TINY_FLAGS = ["--models", "bottleneck", "--size", "32", "--width", "1/16", "--batch", "2"]


def test_card_keeps_other_results_when_one_contender_fails(tmp_path, monkeypatch):
    monkeypatch.setitem(card.CONTENDERS, "broken", (False, None))  # absent in the worker process, which then raises
    monkeypatch.setattr(card, "ROUND_COUNT", 2)
    contenders = ["--contenders", "broken", "engine-eager", "tuned-eager"]
    monkeypatch.setattr(sys, "argv", ["card", "--out", str(tmp_path), *TINY_FLAGS, *contenders])

    assert card.main() == 1

    report = json.loads((tmp_path / "card.json").read_text())
    broken, engine, tuned = report["models"]["bottleneck"]["contenders"].values()
    assert "KeyError: 'broken'" in broken["errors"]["prepare"] and "seconds" not in broken
    assert tuned["agrees"] and tuned["reference"] == "engine-eager" and len(tuned["seconds"]) == 2
    assert tuned["ratio"] == pytest.approx(statistics.median(tuned["seconds"]) / engine["median_seconds"])
    rows = list(csv.DictReader((tmp_path / "profile-bottleneck.csv").read_text().splitlines()))
    assert {row["contender"] for row in rows} == {"engine-eager", "tuned-eager"}
    assert float(rows[0]["total_microseconds"]) > 0 and int(rows[0]["calls"]) > 0


@pytest.mark.parametrize(("kill", "timeout", "expected"), [(False, 0, "TimeoutError"), (True, 60, "exit code -9")])
def test_timeout_or_crash_stops_worker(kill, timeout, expected):
    worker = card.Worker(card.Contender("bottleneck", "engine-eager", 32, 1 / 16, 2))
    if kill:
        worker.process.kill()
    assert worker.receive("warm_up", time.monotonic() + timeout) is None
    assert expected in worker.results["errors"]["warm_up"]
    assert not worker.process.is_alive() and worker.call("prepare", time.monotonic() + 60) is None
