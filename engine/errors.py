"""The exception for invalid user input, and the wrapper that reports it in commands."""

import io
import sys
from collections.abc import Callable


class UsageError(ValueError):
    """Invalid input or settings. The message names the cause and is shown without a traceback."""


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
