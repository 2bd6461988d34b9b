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
from allaprima.engine.settings.stored import MODEL_FILE, RUN_FILE, get_run_directory
from allaprima.engine.storage.files import write_atomic
from allaprima.engine.storage.hub import is_hub_id
from allaprima.engine.storage.model import StoredModel, load_model, save_model
from allaprima.engine.storage.results import MetricResult, load_results


def export_for_hub(run: str | Path, out: str | Path) -> None:
    """Write the model file and a model card, `README.md`, to `out`, which must be a new or empty directory."""
    directory = Path(os.path.realpath(out))
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(f"{out} exists and is not an empty directory; choose another --out")
    model = load_model(run)
    card = render_model_card(model, [] if is_hub_id(run) else _load_own_results(Path(run)))
    directory.mkdir(parents=True, exist_ok=True)
    # The files are moved into place only when both are complete.
    with tempfile.TemporaryDirectory(".partial", ".", directory) as staging:
        save_model(Path(staging, MODEL_FILE), model)
        write_atomic(Path(staging, "README.md"), card.encode())
        for file in sorted(Path(staging).iterdir()):
            file.replace(directory / file.name)


def render_model_card(model: StoredModel, results: list[MetricResult]) -> str:
    """Return the card, with the latest of each of `results` that is a mean over the domains at the model's step."""
    inputs, settings = model.dataset_info.to_json(), model.settings.dump_fixed()
    arguments = f", domain={inputs['domains'][-1]!a}" if inputs.get("domains") else ""
    if condition_count := _count_required_conditions(model):
        arguments += f", conditions={[f'condition{index + 1}.png' for index in range(condition_count)]}"
    latest = {
        (result.metric, result.styles, result.protocol, result.network): result
        for result in results
        if result.step == model.step and not result.source_domain
    }
    template = jinja2.Template(Path(__file__).with_name("model_card.md.jinja").read_text("utf-8"), trim_blocks=True)
    card = template.render(
        settings=settings,
        step=model.step,
        parameter_count=sum(parameter.numel() for parameter in model.network.parameters()),
        arguments=arguments,
        results=[_format_result(result) for result in latest.values()],
        # JSON escapes line breaks, so that no name can end its code block.
        inputs=json.dumps(inputs, indent=1),
        settings_json=json.dumps(settings, indent=1),
    )
    return card + "\n"


def _load_own_results(path: Path) -> list[MetricResult]:
    """Return the stored results. Outside a run, files in one directory may be unrelated models with the same step."""
    directory, name = get_run_directory(path), MODEL_FILE if path.is_dir() else path.name
    return [result for result in load_results(directory) if result.model == name or (directory / RUN_FILE).exists()]


def _count_required_conditions(model: StoredModel) -> int:
    translator = create_translator(model, Runtime(torch.device("cpu")))
    try:
        translator.check_condition_count(0)
    except UsageError:
        return len(translator.specs) - 1
    return 0


def _format_result(result: MetricResult) -> list[str]:
    """Return a row of Markdown cells. It omits `result.data`, which is a local path."""
    network = re.sub(r".*/(?!\d+$)", "", result.network)  # removes the directory of a weights file, but keeps ViT-S/14
    texts = [result.metric, f"{result.value:.4g}", result.styles, result.sample_counts]
    texts += [network, result.resizing, result.protocol]
    return [re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(text.split())) for text in texts]
