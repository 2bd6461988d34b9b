"""`allaprima train`: train a model, or resume a run."""

from collections.abc import Sequence

from allaprima.engine.errors import run_command
from allaprima.engine.runtime.allocator import retain_freed_memory
from allaprima.engine.settings.flags import parse_settings


def main(arguments: Sequence[str] | None = None) -> None:
    settings = parse_settings(arguments)
    from allaprima.engine.training.loop import train  # after parsing, so that --help does not wait for torch

    retain_freed_memory()
    train(settings)


if __name__ == "__main__":
    run_command(main)
