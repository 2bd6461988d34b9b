"""Evaluate a trained model by the protocol of its paper or, without RUN, any system's output directory."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from allaprima.engine.errors import UsageError, run_command
from allaprima.engine.flags import LOAD_OPTIONS, add_runtime_arguments, create_run_parser, parse_positive_int
from allaprima.engine.metrics import DIRECTORY_METRICS
from allaprima.engine.pretrained import INCEPTION_NAMES, LPIPS_BACKBONES
from allaprima.engine.registry import list_model_specs
from allaprima.engine.settings.stored import MODEL_FILE, RUN_FILE, SETTINGS_FILE, get_run_directory, read_toml

if TYPE_CHECKING:
    from allaprima.engine.storage.results import MetricResult

DIRECTORY_OPTIONS = {"sources", "real", "pattern", "size"}
SHARED_OPTIONS = {"generated", "metrics", "limit", "seed", "inception", "device"}


def read_run_defaults(run_directory: Path, model_name: str, data: Path | None) -> dict[str, Any]:
    """Return the run's `vgg` and, unless `data` is another data set, its `data`, `masks`, `conditions` and `pairs`."""
    path = run_directory / SETTINGS_FILE
    settings = read_toml(path) if path.exists() and (run_directory / RUN_FILE).exists() else {}
    if settings.get("model") != model_name:
        return {}
    settings.setdefault("data", run_directory / "demo-data")
    # Masks are matched by file name, so the run's masks could silently match the photos of another data set.
    is_run_data = data is None or data.resolve() == Path(settings["data"]).resolve()
    keys = ("vgg", "data", "masks", "conditions", "pairs") if is_run_data else ("vgg",)
    return {key: settings[key] for key in keys if key in settings}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_run_parser("evaluate", __doc__, is_optional=True)
    add = parser.add_argument
    add("--data", metavar="DIR", type=Path, help="images, laid out as for training (default: the run's)")
    metric_names = "; ".join(f"{name}: {', '.join(spec.metrics)}" for name, spec in list_model_specs().items())
    metric_names += f"; without RUN: {', '.join(DIRECTORY_METRICS)}"
    add("--metrics", metavar="NAME", nargs="+", action="extend", type=str.lower, help=f"{metric_names} (default: all)")
    add("--masks", metavar="DIR", type=Path, help="cfft: class masks, as for training")
    add("--conditions", metavar="DIR", type=Path, nargs="+", action="extend", help="cfft: as for training")
    add("--pairs", metavar="FILE", type=Path, help="cfft: lists the exemplar of each photo")
    add("--limit", metavar="N", type=parse_positive_int, help="maximum number of sources, references and real images")
    add("--outputs", metavar="N", type=parse_positive_int, help="translations per source and domain (default: 10)")
    add("--within", action="store_true", help="translate each domain to itself instead of to the others")
    add("--styles", choices=["reference", "sampled"], help="use only one kind of style (default: both; not for cfft)")
    add("--inception", choices=INCEPTION_NAMES, help="network of FID and KID (default: torchvision; cfft: pytorch-fid)")
    add("--lpips", choices=LPIPS_BACKBONES, help="network of LPIPS (default: alex)")
    add("--vgg", metavar="NAME", help="for semantic and style: vgg19, vgg16 or a file (default: the run's)")
    add("--csv", metavar="FILE", type=Path, help="also write the results to this new CSV file")
    add("--sources", metavar="DIR", type=Path, help="without RUN: the images that were translated to --generated")
    add("--real", metavar="DIR", type=Path, help="without RUN: real images of the target domain")
    add("--pattern", metavar="GLOB", help="without RUN: score only these files, such as '*_fake_B.png'")
    add("--size", metavar="N", type=parse_positive_int, help="without RUN: resize all images to N px (default: 256)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--generated", metavar="DIR", type=Path, help="score the images in DIR instead of the model's outputs")
    add("--save-outputs", metavar="DIR", type=Path, help="also save the outputs in DIR, as --generated reads them")
    add("--write-manifest", metavar="FILE", type=Path, help="only list the outputs that --generated needs, as CSV")
    add_runtime_arguments(parser)
    options = {name: value for name, value in vars(parser.parse_args(arguments)).items() if value is not None}
    csv_path = options.pop("csv", None)
    if csv_path and os.path.lexists(csv_path):
        raise UsageError(f"{csv_path} exists; choose another name for --csv")
    if csv_path and "write_manifest" in options:
        raise UsageError("--csv has no effect with --write-manifest, which computes no results")
    given = {name for name, value in options.items() if value != parser.get_default(name)}
    if unused := given & DIRECTORY_OPTIONS if "run" in given else given - DIRECTORY_OPTIONS - SHARED_OPTIONS:
        flag = "--" + min(unused).replace("cuda_graphs", "no_cuda_graphs").replace("_", "-")
        raise UsageError(f"{flag} applies only {'without' if 'run' in given else 'with'} RUN")
    if "run" not in given and not {"generated", "sources"} <= given:
        parser.error("pass RUN, or else --generated and --sources")

    from allaprima.engine.metrics.evaluation import evaluate_directory
    from allaprima.engine.storage.results import write_csv

    if "run" in given:
        results = evaluate_run(options.pop("run"), options)
    else:
        results = evaluate_directory(**{name: options[name] for name in given}, log=print_note)
        print(*results, sep="\n")
    if csv_path:
        write_csv(csv_path, results)


def print_note(note: str) -> None:
    print(note, file=sys.stderr)


def evaluate_run(run: str, options: dict[str, Any]) -> "list[MetricResult]":
    """Print and return the results of the model `run`, and store them in its directory."""
    from allaprima.engine.data.rules import use_rules
    from allaprima.engine.inference import load
    from allaprima.engine.inference.hub_export import is_hub_directory
    from allaprima.engine.metrics.evaluation import evaluate, write_manifest
    from allaprima.engine.report.page import write_report
    from allaprima.engine.storage.directory import RunDirectory
    from allaprima.engine.storage.hub import is_hub_id
    from allaprima.engine.storage.results import load_results, save_results

    model = load(run, **{name: options.pop(name) for name in LOAD_OPTIONS if name in options})
    directory = get_run_directory(path := Path(run))
    model_file = MODEL_FILE if path.is_dir() else path.absolute().relative_to(directory).as_posix()
    options = read_run_defaults(directory, model.settings.model, options.get("data")) | options
    if "data" not in options:
        raise UsageError(f"--data is required, because {run} has no training settings for this model")
    options["log"] = print_note
    with use_rules(RunDirectory(directory).read_rules_version()):
        if manifest_path := options.pop("write_manifest", None):
            print(f"Listed {write_manifest(model, path=manifest_path, **options):,} translations in {manifest_path}.")
            return []
        load_results(directory)  # rejects an unreadable evaluation.json before the evaluation starts
        results = [replace(result, model=result.model or model_file) for result in evaluate(model, **options)]
    print(*results, sep="\n")
    if is_hub_id(run):
        return results  # there is no run directory to store them in
    if is_hub_directory(directory):  # results name local paths, and the whole directory is uploaded
        print_note(f"note: the results are not stored, because {directory} is a hub directory")
        return results
    save_results(directory, results)
    if not write_report(directory):
        print_note(f"note: {directory / 'report.html'} was not written by allaprima, so it is unchanged")
    return results


if __name__ == "__main__":
    run_command(main)
