"""`train` as a Python function: its result, its callbacks, and learning rates that change on resume."""

import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load
from allaprima.engine.settings import resolve_settings
from allaprima.engine.storage.directory import RunDirectory
from allaprima.engine.training import loop, scoring
from allaprima.engine.training.loop import train
from tests.engine.training import TINY, load_last_checkpoint, read_files, read_log, write_domains


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return TINY | {"data": write_domains(tmp_path_factory.mktemp("data")), "batch": 1, "steps": 3}


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    """A run in another thread, with gradients disabled there, as a notebook may have them."""
    out, events = tmp_path_factory.mktemp("run"), []
    flags = {"out": out, "evaluate_every": 2, "metric": "kid", "save_every": 1, "keep": 3, "deterministic": True}
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(scoring, "compute_score", lambda *_, **__: (0.25, True))
        model = pool.submit(torch.no_grad()(train), settings | flags, [events.append]).result()
    return SimpleNamespace(out=out, events=events, model=model)


def test_result_translates_like_the_stored_model(settings, finished):
    inputs = settings["data"] / "cat/0.png", settings["data"] / "dog/0.png"
    expected = np.asarray(load(finished.out, device="cpu", precision="fp32").translate(*inputs))
    for model in (finished.model, train({"out": finished.out})):
        assert model.step == 3 and np.array_equal(model.translate(*inputs), expected)


def test_global_options_are_restored(finished):
    assert finished.model.settings.deterministic and not torch.are_deterministic_algorithms_enabled()


def test_events_contain_losses_samples_and_metrics(finished):
    events, log = finished.events, read_log(finished.out)
    assert [(x.step, x.metrics, x.samples is None) for x in events] == [
        (1, {}, False),
        (2, {"kid": 0.25}, True),
        (3, {}, False),
    ]
    for event, row in zip(events, log, strict=True):
        assert event.scalars == pytest.approx({key: row[key] for key in row.keys() - {"step", "warnings"}}, rel=1e-5)
        assert event.losses and {f"loss/{name}" for name in event.losses} == {x for x in row if x.startswith("loss/")}
    assert np.array_equal(events[-1].samples, Image.open(finished.out / "samples/0000003.png"))


def raise_error(event):
    raise LookupError("the tracker is offline")


def raise_interrupt(event):
    raise KeyboardInterrupt


def send_sigint(event):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda event: event.stop_training(), None),
        (raise_error, LookupError),
        (lambda _: sys.exit(), SystemExit),
        (raise_interrupt, KeyboardInterrupt),
        (send_sigint, KeyboardInterrupt),
    ],
    ids=["stop", "exception", "exit", "interrupt", "signal"],
)
def test_stopped_run_saves_its_last_step(settings, finished, tmp_path, action, error):
    action_step = 1 if action is send_sigint else 2  # a signal takes effect after the following step
    arguments = settings | {"out": tmp_path}, [lambda event: event.step == action_step and action(event)]
    if error:
        with pytest.raises(error):
            train(*arguments)
    else:
        assert train(*arguments).step == 2
        assert "step 2 of 3" in (tmp_path / "report.html").read_text()
    actual, expected = (RunDirectory(out).get_checkpoint_path(2) for out in (tmp_path, finished.out))
    assert len(read_log(tmp_path)) == 2 and actual.read_bytes() == expected.read_bytes()


def test_second_sigint_exits_without_saving(settings, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(settings | {"out": tmp_path}, [send_sigint, send_sigint])
    assert RunDirectory(tmp_path).get_last_saved_step() == 0


def test_buffered_steps_each_have_an_event(settings, tmp_path, monkeypatch):
    """A GPU reads the losses of several steps together, so a stop takes effect at the last of them."""
    monkeypatch.setitem(loop.FLUSH_INTERVALS, "cpu", 3)
    steps = []
    callbacks = [lambda event: event.step == 2 and event.stop_training(), lambda event: steps.append(event.step)]
    assert train(settings | {"out": tmp_path, "steps": 9}, callbacks).step == 3
    assert steps == [1, 2, 3] and RunDirectory(tmp_path).get_last_saved_step() == 3


def test_learning_rate_changes_on_resume(finished, tmp_path, capsys):
    out = shutil.copytree(finished.out, tmp_path / "copy")
    train({"out": out, "steps": 4, "evaluate_every": 0, "learning_rate": 1e-12})
    assert "after step 3; learning_rate was 0.0001, now 1e-12." in capsys.readouterr().out
    rates = [(row["learning_rate/generator"], row["learning_rate/mapping"]) for row in read_log(out)]
    assert rates == [(1e-4, 1e-6)] * 3 + [(1e-12, 1e-6)]
    before, after = load_last_checkpoint(finished.out), load_last_checkpoint(out)
    frozen, trained = "weights.model.decoder.to_rgb.weight", "weights.model.mapping.head.bias"
    torch.testing.assert_close(after[frozen], before[frozen], rtol=0, atol=1e-9)
    assert not torch.equal(after[trained], before[trained])
    assert resolve_settings(out=out, preset="demo").learning_rate == 1e-12


def test_finished_run_rejects_another_learning_rate(finished):
    before = read_files(finished.out)
    with pytest.raises(UsageError, match=r"already at step 3; learning_rate was 0\.0001, now 0\.5\. Increase --steps"):
        train({"out": finished.out, "learning_rate": 0.5})
    assert read_files(finished.out) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"stpes": 1},), "unknown setting 'stpes'"),
        (("animals.toml",), "settings must be a mapping"),
        (({}, print), "callbacks must be a list of functions"),
        (({}, ["print"]), "callbacks must be a list of functions"),
    ],
)
def test_invalid_arguments_raise_usage_error(arguments, message):
    with pytest.raises(UsageError, match=message):
        train(*arguments)
