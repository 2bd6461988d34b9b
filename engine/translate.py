"""Translate images and videos with a trained model, in the style of references or in sampled styles."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from allaprima.engine.errors import run_command
from allaprima.engine.flags import LOAD_OPTIONS, add_runtime_arguments, create_run_parser, parse_positive_int

SUFFIXES = {"png": ".png", "jpeg": ".jpg", "jpg": ".jpg", "webp": ".webp", "gif": ".gif", "mp4": ".mp4"}


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = create_run_parser("translate", __doc__)
    add = parser.add_argument
    paths: dict[str, Any] = {"metavar": "PATH", "type": Path, "nargs": "+", "action": "extend"}
    add("--source", required=True, help="files or directories: photos, masks or conditions, or videos", **paths)
    add("--videos", action="store_true", help="also translate the videos in source directories")
    add("--reference", help="files or directories of style images; each source is translated with each", **paths)
    add("--conditions", default=[], help="a cascade's inputs, each a file or a directory matched by stem", **paths)
    add("--drawn", action="store_true", help="cfft: the inputs are drawings, so extract no edges or poses from them")
    add("--domain", metavar="NAME", help="the target domain (default: from each reference's directory)")
    add("--count", metavar="N", type=parse_positive_int, help="styles to sample without a reference (default: 1)")
    add("--out", metavar="DIR", type=Path, required=True, help="directory for the results")
    add("--output-size", choices=["model", "source"], default="model", help="whose size to write (default: model)")
    add("--keep-directories", action="store_true", help="reproduce the sources' subdirectories in --out")
    add("--format", choices=SUFFIXES, type=str.lower, help="of images (default: png) or animations (default: webp)")
    add("--quality", metavar="N", type=parse_positive_int, default=95, help="of JPEG and WebP, to 100 (default: 95)")
    add("--grid", action="store_true", help="write one source × style grid, grid.png")
    add("--interpolate", metavar="N", type=parse_positive_int, help="write interpolation.png, N steps between styles")
    add("--animate", action="store_true", help="write each source's interpolation as a loop (default: 24 steps)")
    add("--fps", metavar="N", type=parse_positive_int, help="frames per second of --animate (default: 25)")
    add_runtime_arguments(parser)
    add("--compile", choices=["auto", "on", "off"], default="auto", help="torch.compile; auto skips it on short jobs")
    options = parser.parse_args(arguments)
    options.suffix = SUFFIXES[options.format or ("webp" if options.animate else "png")]
    options.is_figure = (options.grid or options.interpolate) and not options.animate
    if options.reference and options.count:
        parser.error("--count samples styles, so it cannot be combined with --reference")
    if options.quality > 100:
        parser.error(f"--quality must be from 1 to 100, got {options.quality}")
    if options.animate and (options.grid or options.suffix == ".jpg"):
        parser.error("--animate cannot be combined with --grid or --format jpeg")
    if not options.animate and (options.fps or options.suffix == ".mp4"):
        parser.error("--fps and --format mp4 need --animate; a video source is always written as MP4")
    if options.is_figure and (options.output_size == "source" or options.keep_directories):
        parser.error("--output-size source and --keep-directories do not apply to a figure")
    options.count = options.count or (2 if options.interpolate or options.animate else 1)
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)

    from allaprima.engine.inference import load
    from allaprima.engine.inference.jobs import TranslationJob
    from allaprima.engine.inference.sources import find_rows

    model = load(options.run, **{name: getattr(options, name) for name in LOAD_OPTIONS})
    if options.drawn:
        model.disable_extraction()
    model.check_condition_count(len(options.conditions))
    directories = [os.path.abspath(path if path.is_dir() else path.parent) for path in options.source]
    root = os.path.commonpath(directories) if options.keep_directories else None
    rows = find_rows(options.source, options.conditions, options.out, root, options.videos)
    references = None
    if options.reference:
        references = [row[0] for row in find_rows(options.reference, [], options.out, None, include_videos=None)]
    job = TranslationJob(
        model,
        rows,
        references,
        root=root,
        **{name: getattr(options, name) for name in ("out", "suffix", "output_size", "quality")},
        **{name: getattr(options, name) for name in ("domain", "count", "seed")},
    )
    if options.is_figure:
        paths = [job.write_figure(options.interpolate or 0, options.source)]
    elif options.animate:
        paths = job.write_animations(options.interpolate or 24, options.fps or 25)
    else:
        paths = job.write_translations(options.compile)
    print(f"wrote {paths[0]}" if len(paths) == 1 else f"wrote {len(paths):,} files to {options.out}")


if __name__ == "__main__":
    run_command(main)
