"""Exports a trained model as a directory for the Hugging Face hub."""

import json
import os
import re
import tempfile
from pathlib import Path

import jinja2
import torch

from allaprima.engine.errors import UsageError
from allaprima.engine.inference import create_translator
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings.stored import MODEL_FILE, RUN_FILE, RunRecord, get_run_directory, read_run_record
from allaprima.engine.storage.files import write_atomic
from allaprima.engine.storage.hub import is_hub_id
from allaprima.engine.storage.model import StoredModel, load_model, save_model
from allaprima.engine.storage.results import MetricResult, load_results

CARD_FILE = "README.md"
# The metadata line of every card that a release has written, so model_card.md.jinja must keep it.
CARD_SIGNATURE = re.compile(rb"""^library_name:\s*["']?allaprima["']?\s*$""", re.MULTILINE)
# The files that training writes. Results of version 0.1.0 name no file.
RUN_MODEL_NAME = re.compile(r"((model|best|best-.+-\d+|checkpoints/\d+)\.safetensors)?")
DIAGNOSTIC_METRICS = {"domain_accuracy", "real_accuracy"}  # a card would present them as quality
SPLIT_LABELS = {"val": "validation split", "train": "no held-out split"}


def is_hub_directory(directory: Path) -> bool:
    """Return whether `directory` is a result of `export_for_hub`, or a download of one."""
    card = directory / CARD_FILE
    return not (directory / RUN_FILE).exists() and card.is_file() and bool(CARD_SIGNATURE.search(card.read_bytes()))


def export_for_hub(run: str | Path, out: str | Path) -> None:
    """Write the model file and a model card, `README.md`, to `out`, which must be a new or empty directory."""
    directory = Path(os.path.realpath(out))
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(f"{out} exists and is not an empty directory; choose another --out")
    model = load_model(run)
    card = render_model_card(model, None if is_hub_id(run) else Path(run))
    directory.mkdir(parents=True, exist_ok=True)
    # The files are moved into place only when both are complete.
    with tempfile.TemporaryDirectory(".partial", ".", directory) as staging:
        save_model(Path(staging, MODEL_FILE), model)
        write_atomic(Path(staging, CARD_FILE), card.encode())
        for file in sorted(Path(staging).iterdir()):
            file.replace(directory / file.name)


def render_model_card(model: StoredModel, path: Path | None) -> str:
    """Return the card of `model`, which was loaded from `path` or else from the hub.

    Only a run's own file has training settings. Any other may be an imported model, which stores the defaults.
    """
    results, record = _read_provenance(path, model.step) if path else ([], None)
    inputs, fixed = model.dataset_info.to_json(), model.settings.dump_fixed()
    names = (fixed.keys() if record else model.settings.ARCHITECTURE) - model.settings.list_unused_settings()
    settings = {name: value for name, value in fixed.items() if name in names}
    arguments = f", domain={inputs['domains'][-1]!a}" if inputs.get("domains") else ""
    if condition_count := _count_required_conditions(model):
        arguments += f", conditions={[f'condition{index + 1}.png' for index in range(condition_count)]}"
    template = jinja2.Template(Path(__file__).with_name("model_card.md.jinja").read_text("utf-8"), trim_blocks=True)
    card = template.render(
        settings=fixed,
        step=model.step,
        parameter_count=sum(parameter.numel() for parameter in model.network.parameters()),
        arguments=arguments,
        results=[_format_result(result, record) for result in results],
        is_run_file=bool(record),
        # JSON escapes line breaks, so that no name can end its code block.
        inputs=json.dumps(inputs, indent=1),
        settings_json=json.dumps(settings, indent=1),
    )
    return card + "\n"


def _read_provenance(path: Path, step: int) -> tuple[list[MetricResult], RunRecord | None]:
    """Return the results of the model at `path`, and its run's record if training wrote that file.

    The results are the latest means over the domains for each protocol and data set.
    """
    directory = get_run_directory(path)
    name = MODEL_FILE if path.is_dir() else path.absolute().relative_to(directory).as_posix()
    record = read_run_record(directory) if RUN_MODEL_NAME.fullmatch(name) and (directory / RUN_FILE).exists() else None
    latest = {
        (result.metric, result.styles, result.protocol, result.network, result.data_fingerprint): result
        for result in load_results(directory)
        # A run's files have the same weights at one step, whereas other files may be unrelated models.
        if (result.model == name or (record and RUN_MODEL_NAME.fullmatch(result.model)))
        and result.step == step
        and not (result.source_domain or result.is_outdated or result.metric in DIAGNOSTIC_METRICS)
    }
    return list(latest.values()), record


def _count_required_conditions(model: StoredModel) -> int:
    translator = create_translator(model, Runtime(torch.device("cpu")))
    try:
        translator.check_condition_count(0)
    except UsageError:
        return len(translator.specs) - 1
    return 0


def _format_result(result: MetricResult, record: RunRecord | None) -> list[str]:
    """Return a row of Markdown cells. It names the data set by its fingerprint, as `result.data` is a local path."""
    network = re.sub(r".*/(?!\d+$)", "", result.network)  # removes the directory of a weights file, but keeps ViT-S/14
    data = [result.data_fingerprint[:8] or "not recorded"]
    if record and result.data_fingerprint:
        data.append("the model's data set" if result.data_fingerprint == record["fingerprint"] else "another data set")
    if result.split in SPLIT_LABELS:
        data.append(SPLIT_LABELS[result.split])
    value = f"{result.value:.4g}" + (f" (95% interval {result.interval})" if result.interval else "")
    texts = [f"{result.metric} {'↓' if result.lower_is_better else '↑'}", value, ", ".join(data)]
    texts += [result.styles, result.sample_counts, network, result.resizing, result.protocol, result.precision]
    return [re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(text.split())) for text in texts]
