"""Lines for the user about something that the job survives."""

import contextlib
import sys


def tell(text: str) -> None:
    """In one write, so that lines do not mix. A closed or full stderr must not cost a rank."""
    with contextlib.suppress(OSError, ValueError):
        print(f"adaptrain: {text}\n", end="", file=sys.stderr, flush=True)
