"""Whether this process is leaving because of an error, which Python does not tell exit handlers."""

import dis
import functools
import sys
import threading
from types import FrameType
from typing import NoReturn

_status: object = None
_has_status = False
_outermost: FrameType | None = None


def watch_exit_status() -> None:
    global _outermost
    _wrap_exit()
    # Each time, since an import may come before the program itself, as from sitecustomize.
    _outermost = sys._current_frames().get(threading.main_thread().ident or 0)
    while _outermost is not None and _outermost.f_back is not None:
        _outermost = _outermost.f_back


@functools.cache
def _wrap_exit() -> None:
    leave = sys.exit

    @functools.wraps(leave)
    def note_status(status: str | int | None = None, /) -> NoReturn:
        global _status, _has_status
        _status, _has_status = status, True
        leave(status)

    sys.exit = note_status


def is_failing() -> bool:
    """As far as Python shows: `sys.exit` counts only once it is watched."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None or (bool(_status) and not _has_returned())


def may_be_failing() -> bool:
    """For exit handlers. It also counts a `raise SystemExit`, whose status is hidden by then."""
    if is_failing():
        return True
    return not _has_status and _outermost is not None and not _has_returned()


def _has_returned() -> bool:
    """Whether the program has run to its end, so that any `sys.exit` was caught or a thread's."""
    if _outermost is None:
        return False
    return dis.opname[_outermost.f_code.co_code[_outermost.f_lasti]].startswith("RETURN_")
