"""Keeps hold of every descendant, so that none outlives the job."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NoReturn

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A process that is stuck in a driver does not die even of SIGKILL.
_KILL_SECONDS = 5.0


def _ending_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [
        signal.SIGINT,
        signal.SIGTERM,
        signal.SIGQUIT,
        *([] if under_nohup else [signal.SIGHUP]),
    ]


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def end_with_parent() -> None:
    """This process gets SIGTERM when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def shell_status(code: int) -> int:
    """The exit status that a shell gives for Python's return code."""
    return code if code >= 0 else 128 - code


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_exit(code: int) -> str:
    return f"exited with status {code}" if code >= 0 else f"was killed by {signal_name(-code)}"


def run_guarded(work: Callable[[], Coroutine[Any, Any, int]], *, new_session: bool) -> NoReturn:
    """Runs ``work`` in a forked worker, and exits with its status once no descendant is left.

    Nothing can clean up after its own SIGKILL, so there are two processes in two process groups.
    If this one is killed, the worker gets SIGTERM. If the worker is killed, this one inherits and
    kills its descendants. Signals are held back until ``work`` calls ``on_ending_signal``.
    """
    guard = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, _ending_signals())
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    sys.stdout.flush()
    worker = os.fork()
    status = 1
    try:
        if worker:
            status = _wait_for(worker)
        else:
            (os.setsid if new_session else os.setpgrp)()
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            end_with_parent()
            if os.getppid() == guard:
                # Not asyncio.run(), which would give up the signal handlers before the sweep.
                loop = asyncio.SelectorEventLoop()
                status = loop.run_until_complete(work())
    except Exception:
        traceback.print_exc()
    finally:
        kill_descendants()
        os._exit(status)


def _wait_for(worker: int) -> int:
    def forward(number: int, _frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, number)

    for number in _ending_signals():
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ending_signals())
    return shell_status(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))


def on_ending_signal(handler: Callable[[int], None]) -> None:
    for number in _ending_signals():
        asyncio.get_running_loop().add_signal_handler(number, handler, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ending_signals())


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def signal_descendants(number: int) -> None:
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def kill_tree(child: subprocess.Popen[bytes]) -> None:
    """Nothing happens once it has been reaped, when its id may be another's."""
    if child.returncode is None:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(child.pid)
            for process in (*root.children(recursive=True), root):
                with contextlib.suppress(psutil.Error):
                    process.kill()


def kill_descendants() -> None:
    """Repeats, because a process may fork between being listed and being killed."""
    deadline = time.monotonic() + _KILL_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                signal_descendants(signal.SIGKILL)
                time.sleep(0.005)


class Children:
    """Starts processes, and reaps them along with the orphans that this process inherits."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[subprocess.Popen[bytes], Callable[[int], None]]] = {}
        self._none_left = asyncio.Event()
        self._none_left.set()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self, command: Sequence[str], on_exit: Callable[[int], None], **options: Any
    ) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, **options)
        self._running[process.pid] = (process, on_exit)
        self._none_left.clear()
        return process

    async def wait(self, seconds: float) -> None:
        """Until no descendant is left, or the time is up."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._none_left.wait(), seconds)

    def _reap(self) -> None:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._running:
                    process, on_exit = self._running.pop(ended[0])
                    process.returncode = os.waitstatus_to_exitcode(ended[1])
                    on_exit(process.returncode)
        except ChildProcessError:
            self._none_left.set()
