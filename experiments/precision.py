"""Train the bottleneck model with the default 16-bit precision and in float32, and compare their metrics."""

from pathlib import Path

from allaprima.engine.errors import run_command
from experiments import leakage, trials


def main() -> None:
    parser = trials.create_parser("precision", __doc__)
    parser.add_argument("--data", metavar="DIR", type=Path, help="domains of images (default: generated shapes)")
    options, flags = parser.parse_known_args()
    leakage.compare_variants(options, {"default": [], "float32": ["--precision", "fp32", "--compile", "off"]}, flags)


if __name__ == "__main__":
    run_command(main)
