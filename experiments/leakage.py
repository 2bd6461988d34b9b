"""Train the content bottleneck at several penalty weights and plain StarGAN v2, and compare their leakage."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from allaprima.engine.errors import run_command
from allaprima.engine.inference import Translator, load
from allaprima.engine.metrics.evaluation import evaluate
from allaprima.engine.settings import Settings
from allaprima.engine.settings.flags import parse_settings
from experiments import shapes, trials

DEFAULT_FLAGS = ["--preset", "demo"]
COLUMNS = {
    "leakage": "Leakage ↓",
    "source_share": "Source share ↓",
    "structure": "Structure ↑",
    "lpips_diversity": "Diversity ↑",
    "kid": "KID ↓",
}


def evaluate_run(settings: Settings, has_ground_truth: bool) -> dict[str, trials.Row]:
    assert settings.out and settings.data
    model, tables = load(settings.out, device=settings.device, precision="fp32"), {}
    for title, within in (("Across domains", False), ("Within a domain", True)):
        metrics = ["kid", "lpips", "leakage"]
        results = evaluate(model, settings.data, metrics, within=within, outputs=2, lpips="vgg", reduced=True)
        means = {result.metric: result.value for result in results if not result.source_domain}
        tables[title] = {column: means[metric] for metric, column in COLUMNS.items()}
        if has_ground_truth:
            tables[title]["True error ↓"] = _compute_true_error(model, settings.data / "val", within)
    return tables


def _compute_true_error(model: Translator, directory: Path, within: bool) -> float:
    """Return the mean absolute error, in [0, 1], from the image with the source's content and the reference's style."""
    files, errors = sorted(directory.glob("*/*.png")), []
    for reference in files:
        domain = reference.parent.name
        sources = [file for file in files if file != reference and (file.parent.name == domain) == within]
        for source, output in zip(sources, model.translate(sources, reference), strict=True):
            expected = shapes.render_shape(int(source.stem), int(reference.stem), domain, model.size)
            errors.append(np.abs(np.asarray(output, float) - np.asarray(expected)).mean() / 255)
    return float(np.mean(errors))


def compare_variants(options: argparse.Namespace, variants: dict[str, list[str]], flags: list[str]) -> None:
    """Train and evaluate `variants` on `options.data`, or on the generated shapes if that is None."""
    if options.data:
        data = trials.ensure_validation_split(options.data, options.out, max_count=16)
    else:
        data = shapes.write_dataset(options.out, parse_settings([*DEFAULT_FLAGS, *flags, "--data", "shapes"]).size)
    evaluator = partial(evaluate_run, has_ground_truth=not options.data)
    trials.run_trials(
        variants, [*DEFAULT_FLAGS, *flags, "--data", str(data)], evaluator, options.out / data.name, options
    )


def main() -> None:
    parser = trials.create_parser("leakage", __doc__)
    parser.add_argument("--data", metavar="DIR", type=Path, help="domains of images (default: generated shapes)")
    parser.add_argument("--penalties", metavar="X", nargs="+", default=["8e-6", "8e-5", "8e-4"])
    options, flags = parser.parse_known_args()
    variants = {f"bottleneck-{weight}": ["--penalty-weight", weight] for weight in options.penalties}
    compare_variants(options, {"stargan2": ["--model", "stargan2"]} | variants, flags)


if __name__ == "__main__":
    run_command(main)
