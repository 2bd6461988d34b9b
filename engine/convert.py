"""Import a checkpoint of the official StarGAN v2 (the AFHQ layout) or MUNIT as a run."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from allaprima.engine.errors import run_command


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="allaprima convert", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", type=Path, help="NNNNNN_nets_ema.ckpt or NNNNNN_nets.ckpt; gen_N.pt")
    add("--model", metavar="NAME", default="stargan2", help="stargan2 or munit (default: stargan2)")
    add("--size", metavar="N", type=int, help="the image size that munit was trained at (default: 256)")
    add("--domains", metavar="NAME", nargs="+", required=True, help="in the checkpoint's order; AFHQ: cat dog wild")
    add("--out", metavar="RUN", type=Path, required=True, help="a new or empty directory")
    options = parser.parse_args(arguments)

    from allaprima.engine.inference.official import convert

    model = convert(options.checkpoint, options.domains, options.out, options.model, options.size)
    settings, domains = model.settings, ", ".join(model.dataset_info.domains)
    print(f"wrote {options.out}: {settings.model} at {settings.size} px, for {domains}")


if __name__ == "__main__":
    run_command(main)
