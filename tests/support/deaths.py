"""Kills a rank at an exact point among its calls."""

import os
import re
import signal
from pathlib import Path

from adaptrain._submission import Submitter

VOTE = r"backward\(\)"


def die():
    Path(f"death.{os.getpid()}").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def die_before(pattern, nth=1):
    """From now on, counts the calls whose names match."""
    left = nth

    def guard(method, place_of_name):
        def guarded(self, *arguments, **options):
            nonlocal left
            left -= bool(re.search(pattern, arguments[place_of_name] or ""))
            if not left:
                die()
            return method(self, *arguments, **options)

        return guarded

    Submitter._submit = guard(Submitter._submit, 3)
    Submitter._start_group = guard(Submitter._start_group, 1)
