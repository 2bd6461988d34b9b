"""The exception for invalid user input, the check for optional dependencies, and the wrapper that reports both."""

import io
import sys
from collections.abc import Callable
from importlib import import_module

# The modules that the engine imports from each extra of pyproject.toml.
EXTRA_MODULES = {
    "dali": ("nvidia.dali",),
    "extract": ("dlib",),
    "heic": ("pillow_heif",),
    "onnx": ("onnx", "onnxscript"),
    "video": ("av",),
}


class UsageError(ValueError):
    """Invalid input or settings. The message names the cause and is shown without a traceback."""


def require_extra(extra: str, feature: str, error_class: type[Exception] = UsageError) -> None:
    """Import the modules of `extra`, or raise `error_class` with the command that installs it for `feature`."""
    try:
        for module in EXTRA_MODULES[extra]:
            import_module(module)
    except ImportError as error:
        alternative = ", or '.[dali-cuda12]' for CUDA 12," if extra == "dali" else ""
        raise error_class(
            f"{feature} needs the `{extra}` extra ({error}); run pip install '.[{extra}]'{alternative} in the checkout"
        ) from error


def run_command(main: Callable[[], None]) -> None:
    """Call `main`. On `UsageError` or `OSError`, print one message and exit with status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # paths need not be encodable
    try:
        main()
    except (UsageError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
