"""Write a trained model as one ONNX file, or as a directory for the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from allaprima.engine.errors import run_command
from allaprima.engine.flags import create_run_parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_run_parser("export", __doc__)
    parser.add_argument(
        "--out", metavar="PATH", type=Path, required=True, help="FILE.onnx, or the directory for the hub"
    )
    parser.add_argument("--format", choices=["onnx", "hub"], default="onnx", help="what to write (default: onnx)")
    parser.add_argument("--sampled", action="store_true", help="take a latent vector in place of a reference image")
    options = parser.parse_args(arguments)
    if options.format == "hub":
        if options.sampled:
            parser.error("--sampled applies only to --format onnx")

        from allaprima.engine.inference.hub_export import export_for_hub

        export_for_hub(options.run, options.out)
        print(f"wrote {options.out}: add a license and a description of the data to its README.md before you upload it")
        return

    from allaprima.engine.inference.exporting import export

    shapes = export(options.run, options.out, sampled=options.sampled)
    inputs = ", ".join(f"{name} ({', '.join(['batch', *map(str, shape)])})" for name, shape in shapes.items())
    print(f"wrote {options.out}: {inputs} → image")


if __name__ == "__main__":
    run_command(main)
