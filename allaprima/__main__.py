"""The `allaprima` command. It imports only the chosen subcommand's module, so that `--help` is fast."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from allaprima.engine.errors import run_command


class Command(NamedTuple):
    module: str  # defines `main(arguments)`
    summary: str


COMMANDS = {
    "train": Command("allaprima.engine.train", "train a model, or resume a run"),
    "translate": Command("allaprima.engine.translate", "translate with a trained model"),
    "evaluate": Command("allaprima.engine.evaluate", "compute a trained model's metrics"),
    "report": Command("allaprima.engine.report.__main__", "write a page that shows one or several runs"),
    "export": Command("allaprima.engine.export", "write a trained model for use elsewhere"),
    "convert": Command("allaprima.engine.convert", "import an official checkpoint as a run"),
    "prepare": Command("allaprima.engine.prepare.__main__", "prepare a data set for training"),
}


class PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # its import would be a large part of the time of --help

        print(f"allaprima {version('allaprima')}")
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="allaprima",
        description="Train and use image-to-image GANs.",
        epilog="`allaprima COMMAND --help` lists a command's arguments.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=PrintVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.summary)
    name = parser.parse_args(arguments[:1] or ["--help"]).command
    run_command(lambda: import_module(COMMANDS[name].module).main(arguments[1:]))


if __name__ == "__main__":
    main()
