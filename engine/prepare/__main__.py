"""Convert a published dataset to the layout that training reads, or extract content images from photos."""

import argparse
from pathlib import Path

from allaprima.engine.errors import UsageError, run_command
from allaprima.engine.extractors import EXTRACTOR_CLASSES
from allaprima.engine.flags import parse_positive_int


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="allaprima prepare", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    cub = commands.add_parser("cub47", help="the content-bottleneck paper's 47 bird domains, from CUB-200-2011")
    cub.add_argument("source", type=Path, help="the CUB_200_2011 directory")
    cub.add_argument("--segmentations", type=Path, metavar="DIR", help="CUB's masks (default: SOURCE/segmentations)")
    cub.add_argument("--size", type=int, default=128, metavar="N", help="output image size (default: %(default)s)")
    halves = commands.add_parser("side-by-side", help="split pix2pix-style pairs into two directories")
    halves.add_argument("source", type=Path, help="a directory of files, each with two images side by side")
    halves.add_argument("--names", nargs=2, default=["left", "right"], help="output directories (default: left right)")
    for command in (cub, halves):
        command.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    add = commands.add_parser("extract", help="write each photo's sketch, face edges, pose or head pose").add_argument
    add("extractor", choices=list(EXTRACTOR_CLASSES))
    add("source", type=Path, help="a directory of photos")
    add("--out", type=Path, required=True, metavar="DIR", help="a directory for the images; an earlier one is resumed")
    add("--size", type=int, default=512, metavar="N", help="the images' shorter side (default: %(default)s)")
    add("--batch", type=parse_positive_int, metavar="N", help="photos per pass (default: 8 on a GPU, 1 on a CPU)")
    add("--device", metavar="D", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    args = parser.parse_args(argv)
    if args.command == "extract":
        _run_extraction(args)
        return

    from allaprima.engine.prepare.cub import write_cub47
    from allaprima.engine.prepare.side_by_side import write_halves

    if args.command == "cub47":
        count = write_cub47(args.source, args.segmentations or args.source / "segmentations", args.out, args.size)
    else:
        count = write_halves(args.source, args.out, args.names)
    print(f"wrote {count:,} images to {args.out}")


def _run_extraction(args: argparse.Namespace) -> None:
    from allaprima.engine.prepare.extract import write_content
    from allaprima.engine.runtime.device import select_device

    result = write_content(args.extractor, args.source, args.out, args.size, select_device(args.device), args.batch)
    if result.undetected:
        print(f"photos with no detected face or person ({len(result.undetected):,}):", *result.undetected, sep="\n  ")
    if not result.written_count + result.kept_count:
        raise UsageError(f"no face or person was detected in any photo in {args.source}")
    kept = f", and kept {result.kept_count:,} from an earlier extraction" if result.kept_count else ""
    print(f"wrote {result.written_count:,} images to {args.out}{kept}")


if __name__ == "__main__":
    run_command(main)
