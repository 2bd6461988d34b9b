"""Arguments that the commands on a trained run share. Nothing here imports PyTorch."""

import argparse

LOAD_OPTIONS = ("device", "precision", "batch", "cuda_graphs")  # the runtime arguments that `load` takes


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 0 to 2^63 − 1")
    return int(text)


def create_run_parser(command: str, description: str | None, is_optional: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"allaprima {command}", description=description, allow_abbrev=False)
    text = "run directory, model file, checkpoint, or hub id OWNER/NAME"
    parser.add_argument("run", metavar="RUN", nargs="?" if is_optional else None, help=text)
    return parser


def add_runtime_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seed", metavar="N", type=_parse_seed, default=0, help="the random seed (default: 0)")
    add("--device", metavar="D", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--precision", choices=["auto", "bf16", "fp16", "fp32"], default="auto", help="of the model (default: auto)")
    add("--batch", metavar="N", type=parse_positive_int, help="images per pass (default: by device and image size)")
    add("--no-cuda-graphs", dest="cuda_graphs", action="store_false", help="on a GPU, do not replay CUDA graphs")
