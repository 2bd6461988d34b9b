import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tomlkit
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from allaprima.engine.errors import UsageError
from allaprima.engine.report import __main__ as command
from allaprima.engine.report.charts import build_sections
from allaprima.engine.report.events import EventWriter
from allaprima.engine.report.labels import GridLabels, Label, read_labels
from allaprima.engine.report.log import summarize_log
from allaprima.engine.report.page import compute_refresh_interval, write_report
from allaprima.engine.storage.results import MetricResult, save_results
from allaprima.engine.training.loop import train
from tests.engine.training import TINY

HTML_PAYLOAD = "<script>window.ran=1</script><img src=//example.invalid onerror=window.ran=1>"
LABELS = GridLabels(
    [Label("cat", "a.png"), Label(f'">{HTML_PAYLOAD}', "b.png")], [Label("dog", "c.png"), Label("", "d.png")]
)
COLORS = {10: (200, 0, 0), 20: (0, 200, 0), 30: (0, 0, 200)}


def write_log(directory, records, tail=""):
    (directory / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records) + tail)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "samples").mkdir()
    (tmp_path / "settings.toml").write_text(
        tomlkit.dumps({"model": "bottleneck", "steps": 40, "masks": [HTML_PAYLOAD]})
    )
    (tmp_path / "run.json").write_text(
        json.dumps({"format": 1, "hardware": {"device": "Abacus"}, "data": HTML_PAYLOAD})
    )
    records = [{"step": step, "images_per_second": 12.5, f"loss/{HTML_PAYLOAD}/r1": 1 / step} for step in range(1, 31)]
    records[4]["images_per_second"] = float("nan")
    records[9]["warnings"] = ["The output is blank"]
    records[29] |= {"warnings": [f"{HTML_PAYLOAD} waits for data"], "metric/kid": 0.25}
    write_log(tmp_path, records, tail='{"step": 31, "images_pe')
    for step, color in COLORS.items():
        Image.new("RGB", (96, 96), color).save(tmp_path / "samples" / f"{step:07d}.png", pnginfo=LABELS.to_png_info())
    protocol = {"generated": 40, "real": 9, "network": "Some network", "resizing": "299 px", "data": HTML_PAYLOAD}
    save_results(
        tmp_path, [MetricResult(metric="fid", value=17.25, lower_is_better=True, styles="sampled", **protocol)]
    )
    return tmp_path


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


def test_report_renders_offline_and_escapes_user_text(run, page, tmp_path_factory):
    write_report(run)
    report_copy = shutil.copy(run / "report.html", tmp_path_factory.mktemp("elsewhere") / "report.html")
    errors, requests = [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report_copy.as_uri())

    text = page.inner_text("body")
    assert text.count(HTML_PAYLOAD) == 5  # the data, a warning, a row label, a result and a setting
    assert all(
        expected in text for expected in ("step 30 of 40", "12.5 images per second", "Abacus", "17.25", "Some network")
    )
    assert page.get_by_role("alert").all_inner_texts() == [f"{HTML_PAYLOAD} waits for data"]
    assert "Last at step 10: The output is blank" in page.text_content("details")
    assert page.locator("polyline:not(.unsmoothed)").count() == 3

    for index, (step, color) in enumerate(COLORS.items()):
        page.get_by_role("slider").fill(str(index))
        assert page.inner_text("output") == f"Step {step}"
        page.locator(".frame:visible").screenshot(path=run / "shown.png")
        assert np.allclose(Image.open(run / "shown.png").getpixel((20, 20))[:3], color, atol=4)

    assert page.evaluate("window.ran") is None
    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [report_copy.as_uri()]


def test_labels_are_aligned_with_their_rows_and_columns(run, page):
    write_report(run)
    page.goto((run / "report.html").as_uri())
    image = page.locator(".frame:visible").bounding_box()
    for title, axis, extent, index in [("cat/a.png", "y", "height", 1), ("d.png", "x", "width", 2)]:
        box, cell_size = page.get_by_title(title).bounding_box(), image[extent] / 3
        assert (box[axis], box[extent]) == pytest.approx((image[axis] + index * cell_size, cell_size), abs=1)


def test_grid_without_stored_labels_is_numbered(tmp_path):
    Image.new("RGB", (128, 96)).save(path := tmp_path / "grid.png")
    assert [[label.name for label in labels] for labels in read_labels(path, 32)] == [["1", "2"], ["1", "2", "3"]]
    assert read_labels(path, 64) is None and read_labels(path, None) is None


@pytest.mark.parametrize("flags", [{}, {"model": "munit", "size": 64}], ids=["bottleneck", "munit"])
def test_training_labels_its_grids_and_updates_report_between_them(tmp_path, monkeypatch, flags):
    values = {f"{domain}/{i}.png": 40 * (3 * d + i) for d, domain in enumerate(("cat", "dog")) for i in range(3)}
    for name, value in values.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (32, 32), value).save(tmp_path / "data" / name)
    monkeypatch.setattr("allaprima.engine.training.logger.compute_refresh_interval", lambda _: 0)
    out, reports = tmp_path / "run", []
    settings = TINY | {"data": tmp_path / "data", "out": out, "steps": 3, "batch": 1} | flags
    train(settings, [lambda _: reports.append((out / "report.html").read_text())])
    assert "step 2 of 3" in reports[1] and ['id="refresh"' in report for report in reports] == [True, True, False]

    path, size = out / "samples/0000003.png", settings["size"]
    labels, cells = read_labels(path, size), np.asarray(Image.open(path))[16::size, 16::size, 0]
    assert [values["/".join(label)] for label in labels.sources] == list(cells[1:, 0])
    assert [values["/".join(label)] for label in labels.references] == list(cells[0, 1:])


def test_page_reloads_with_its_state_until_the_run_finishes(run, page):
    write_report(run)
    page.set_viewport_size({"width": 800, "height": 400})
    page.clock.install()
    page.goto((run / "report.html").as_uri())
    page.get_by_text("Earlier warnings").click()
    page.get_by_role("slider").fill("1")
    with (run / "log.jsonl").open("a") as log:
        log.write('\n{"step": 35}\n')
    write_report(run)

    page.get_by_label("Refresh").uncheck()
    page.clock.run_for(60_000)
    assert "step 30 of 40" in page.inner_text("header")
    page.get_by_label("Refresh").check()
    page.evaluate("scrollTo(0, 300)")
    with page.expect_event("load"):
        page.clock.run_for(15_000)
    assert "step 35 of 40" in page.inner_text("header") and page.evaluate("scrollY") == 300
    assert page.inner_text("output") == "Step 20" and page.get_by_text("Last at step 10").is_visible()

    page.get_by_role("slider").fill("2")  # the last position follows new grids
    shutil.copy(run / "samples/0000030.png", run / "samples/0000040.png")
    write_log(run, [{"step": 40}])
    write_report(run)
    page.clock.run_for(15_000)
    expect(page.locator("output")).to_have_text("Step 40")
    assert page.locator("#refresh").count() == 0


def test_page_of_stopped_run_does_not_reload(run, page):
    os.utime(run / "log.jsonl", (time.time() - 7200,) * 2)
    write_report(run)
    page.goto((run / "report.html").as_uri())
    assert page.locator("#refresh").count() == 1 and page.locator("#refresh").is_hidden()


def test_slow_write_lengthens_refresh_interval():
    assert (compute_refresh_interval(0.05), compute_refresh_interval(2)) == (15, 200)


def test_losses_are_smoothed_without_lag_and_other_curves_are_not(tmp_path):
    noisy = [{"loss/a": step + 40 * (-1) ** step, "metric/kid": step % 2} for step in range(1, 201)]
    write_log(tmp_path, [{"step": step, "learning_rate/a": 1e-4, **row} for step, row in enumerate(noisy, 1)])
    (metric,), (loss,), _, (rate,) = build_sections([summarize_log(tmp_path / "log.jsonl")]).values()

    def read_values(points):
        coordinates = [int(point.split(",")[1]) for point in points.split()]
        return np.interp(coordinates, (0, 1000), loss.value_range[::-1])

    trend, middle = np.arange(1, 201), slice(20, -10)
    assert np.abs(read_values(loss.series[0].points) - trend)[middle].max() < 3
    assert np.abs(read_values(loss.series[0].unsmoothed_points) - trend)[middle].min() > 39
    assert not metric.series[0].unsmoothed_points and metric.value_range == (0, 1)
    assert {point.split(",")[1] for point in rate.series[0].points.split()} == {"500"}


@pytest.fixture
def other_run(run, tmp_path_factory):
    other = shutil.copytree(run, tmp_path_factory.mktemp("other") / "<img src=x onerror=window.ran=1>")
    (other / "settings.toml").write_text(tomlkit.dumps({"model": "bottleneck", "steps": 20}))
    (other / "samples/0000030.png").unlink()
    write_log(other, [{"step": step, "images_per_second": 50.0, "loss/extra": 1.0} for step in range(1, 21)])
    return other


def test_comparison_shows_runs_together(run, other_run, page, monkeypatch):
    monkeypatch.chdir(other_run.parent)
    command.main([str(run), str(other_run), f"{other_run}/"])
    page.goto(Path("comparison.html").absolute().as_uri())
    assert page.locator("#legend .run").all_inner_texts() == [run.name, other_run.name]
    assert page.locator(".grid output").all_inner_texts() == ["Step 30", "Step 20"]
    page.get_by_role("slider").fill("0")
    assert page.locator(".grid output").all_inner_texts() == ["Step 10", "Step 10"]

    lines = page.get_by_label("images per second by step").locator("polyline:not(.unsmoothed)").all()
    assert [line.get_attribute("points").split()[-1] for line in lines] == ["1000,1000", "655,0"]  # shared axes
    legend_colors = page.locator("#legend .run").evaluate_all("items => items.map(x => getComputedStyle(x).color)")
    assert [line.evaluate("x => getComputedStyle(x).stroke") for line in lines] == legend_colors
    assert len(set(legend_colors)) == 2
    assert page.get_by_role("row", name="steps 40 20").count() == 1 and "model" in page.locator("dt").all_inner_texts()
    assert page.get_by_role("row", name="17.25").count() == 2
    assert page.locator("#refresh").count() == 0 and page.evaluate("window.ran") is None


def test_runs_with_equal_names_are_distinguished(run, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    copies = [str(shutil.copytree(run, root / parent / "seed0")) for parent in ("a", "b")]
    command.main([*copies, "--out", str(root / "new/page.html")])
    assert all(f">{name}/seed0<" in (root / "new/page.html").read_text() for name in ("a", "b"))


def test_watch_rewrites_page_until_runs_finish(run, other_run, monkeypatch):
    path, pages = other_run.parent / "page.html", []

    def advance_run(seconds):
        pages.append(path.read_text())
        write_log(run, [{"step": 30 + 5 * len(pages)}])

    monkeypatch.setattr(command, "time", SimpleNamespace(sleep=advance_run, perf_counter=time.perf_counter))
    command.main([str(run), str(other_run), "--watch", "--out", str(path)])
    assert len(pages) == 2 and "35 of 40" in pages[1] and 'id="refresh"' in pages[1]
    assert "40 of 40" in path.read_text() and 'id="refresh"' not in path.read_text()


def test_command_rejects_invalid_runs_and_keeps_other_files(run):
    before = (run / "log.jsonl").read_bytes()
    for arguments, message in [
        ([run, run / "samples"], "samples is not a run directory"),
        ([run / str(index) for index in range(65)], "at most 64 runs, got 65"),
        ([run, "--out", run / "log.jsonl"], "was not written by allaprima"),
    ]:
        with pytest.raises(UsageError, match=message):
            command.main(list(map(str, arguments)))
    assert (run / "log.jsonl").read_bytes() == before


def test_report_of_long_run_is_small_and_keeps_rare_records(tmp_path):
    records = [{"step": step, "loss/d/real": step % 7} for step in range(1, 100_001)]
    for record in records[15::16]:
        record["loss/d/r1"] = 1.0
    records[54_320] |= {"metric/fid": 3.0, "warnings": ["Once only"]}
    write_log(tmp_path, records)
    (tmp_path / "samples").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)).save(tmp_path / "noise.png")
    for step in range(1000, 100_001, 1000):
        os.link(tmp_path / "noise.png", tmp_path / "samples" / f"{step:07d}.png")

    write_report(tmp_path)

    report = (tmp_path / "report.html").read_text()
    assert len(report) < 3_500_000
    assert all(expected in report for expected in ("Once only", 'alt="Step 1,000"', 'alt="Step 100,000"'))
    curves = summarize_log(tmp_path / "log.jsonl").curves
    assert curves["metric/fid"] == [(54_321, 3.0)]
    assert (curves["loss/d/real"][0], curves["loss/d/real"][-1]) == ((1, 1), (100_000, 100_000 % 7))
    assert 50 < len(curves["loss/d/r1"]) <= 240
    assert np.mean([value for _, value in curves["loss/d/real"]]) == pytest.approx(3, abs=0.2)


def test_report_tolerates_missing_files_and_corrupt_image(tmp_path):
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples" / "0000001.png").write_bytes(b"")
    write_report(tmp_path)
    assert f"<h1>{tmp_path.name}</h1>" in (tmp_path / "report.html").read_text()


def test_tensorboard_shows_each_step_once_after_a_resume(run):
    for steps, value in ((range(1, 6), 1.0), (range(4, 8), 2.0)):
        events = EventWriter(run, steps[0])
        for step in steps:
            events.add_record({"step": step, "loss/d/real": value, "warnings": ["text"]})
        events.add_sample_grid(steps[-1], run / "samples" / "0000010.png")
        events.close()

    accumulator = EventAccumulator(str(run)).Reload()
    assert [(event.step, event.value) for event in accumulator.Scalars("loss/d/real")] == list(
        enumerate([1] * 3 + [2] * 4, 1)
    )
    assert [(image.step, image.width) for image in accumulator.Images("samples")] == [(7, 96)]


def test_reports_of_this_and_released_versions_are_replaced(run):
    shutil.copy(Path(__file__).parent / "stored" / "0.1.0" / "report.html", run)
    assert write_report(run) and "17.25" in (run / "report.html").read_text()
    write_log(run, [{"step": 33}])
    assert write_report(run) and "step 33 of 40" in (run / "report.html").read_text()


@pytest.mark.parametrize("name", ["evaluation.json", "settings.toml", "run.json"])
def test_unreadable_run_file_becomes_report_warning(run, name):
    (run / name).write_text("{")
    write_log(run, [{"step": 3}, {"epoch": 1}, [], 7])
    write_report(run)
    report = (run / "report.html").read_text()
    assert f"Failed to read {name}" in report and "step 3" in report and (run / name).read_text() == "{"
