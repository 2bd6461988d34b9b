"""Train CFFT-GAN and its AdaIN and no-Hiformer variants for the same number of steps, and compare their metrics."""

import tempfile
from pathlib import Path

import tomlkit

from allaprima.engine.errors import run_command
from allaprima.engine.inference import load
from allaprima.engine.metrics.evaluation import evaluate
from allaprima.engine.recipes.cfft.settings import CfftSettings
from allaprima.engine.settings import Settings
from experiments import trials
from experiments.published import VARIANTS

# The settings of the results in docs/experiments.md, fixed here so that they do not follow the defaults or a preset.
PINNED_SETTINGS = {
    "model": "cfft",
    "size": 64,
    "width": 1 / 8,
    "batch": 4,
    "steps": 300,
    "save_every": 100,
    "sample_every": 50,
    "diff_augment": False,
    "vgg": "vgg16",
    "real_share": 0.0,
    "features": 64,
    "hiformer": ["1x2", "4x2", "16x2", "64x2", "16x2", "4x2", "1x2", "1x1"],
    "init_gain": 1.0,
    "learning_rate": 2e-3,
    "discriminator_learning_rate": 1e-3,
    "align_weight": 10.0,
    "match_weight": 10.0,
    "perceptual_weight": 0.001,
    "contextual_weight": 1.0,
    "adversarial_weight": 10.0,
    "colour_weight": 2000.0,
    "conditional_discriminator": False,
    "discriminator_match_weight": 0.0,
}
COLUMNS = {"lpips_paired": "Paired LPIPS ↓", "semantic": "Semantic consistency ↑", "style": "Style similarity ↑"}


def evaluate_run(settings: Settings) -> dict[str, trials.Row]:
    assert isinstance(settings, CfftSettings) and settings.out and settings.data
    results = evaluate(
        load(settings.out, device=settings.device, precision="fp32"),
        settings.data,
        ["lpips", "semantic", "style"],
        masks=settings.masks,
        conditions=settings.conditions,
        lpips="vgg",
        vgg=settings.vgg,
    )
    values = {result.metric: result.value for result in results}
    return {"Held-out photos": {column: values[metric] for metric, column in COLUMNS.items()}}


def main() -> None:
    parser = trials.create_parser("fusion", __doc__)
    parser.add_argument("--data", metavar="DIR", type=Path, required=True, help="photos; add --masks or --conditions")
    parser.add_argument("--preset", metavar="NAME", help="a preset of engine.train to use instead of the small scale")
    options, flags = parser.parse_known_args()
    data = trials.ensure_validation_split(options.data, options.out, max_count=24)
    variants = {name: VARIANTS[name] for name in ("cfft", "no-hiformer", "adain")}
    implied_settings = CfftSettings.get_implied_settings(PINNED_SETTINGS)
    pinned_settings = {key: value for key, value in implied_settings.items() if value is not None} | PINNED_SETTINGS
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "fusion.toml")
        config_path.write_text(tomlkit.dumps({"preset": options.preset} if options.preset else pinned_settings))
        shared_flags = ["--model", "cfft", "--config", str(config_path), *flags, "--data", str(data)]
        trials.run_trials(variants, shared_flags, evaluate_run, options.out / f"{data.name}-fusion", options)


if __name__ == "__main__":
    run_command(main)
