"""``run``, which Horovod's users know as ``horovod.run``."""

import codecs
import contextlib
import dataclasses
import json
import math
import os
import pickle
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import click

from adaptrain._bootstrap.background import BackgroundLoop
from adaptrain._bootstrap.exchange import Deadline
from adaptrain._bootstrap.rendezvous import Ticket
from adaptrain._memory_file import create_memory_file
from adaptrain.launch._cli import HOROVODRUN
from adaptrain.launch._find_mpi import MpiUnavailable
from adaptrain.launch._function.desk import Desk
from adaptrain.launch._function.protocol import CALLER_VARIABLE
from adaptrain.launch._function.task import pack
from adaptrain.launch._plan import Plan, given_flags, make_plan
from adaptrain.launch._processes import describe_exit

T = TypeVar("T")
_Path = str | os.PathLike[str]
_REMEMBERED_CHARACTERS = 1 << 14


def run(
    func: Callable[..., T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | Sequence[str] | None = None,
    hostfile: _Path | None = None,
    host_discovery_script: _Path | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: _Path | None = None,
    disable_cache: bool | None = None,
    output_filename: _Path | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | Sequence[str] | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    executable: _Path | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """Calls ``func(*args, **kwargs)`` on every rank of a new job, and returns the results by rank.

    An elastic job gives the results of the ranks that finished, in their last order.

    The options are ``horovodrun``'s, and ``executable`` is the ranks' Python. A bad option raises
    ValueError. A job that fails raises RuntimeError, with the traceback of the first rank that
    raised an exception, and with that exception as its ``__cause__``.
    """
    if np is not None and num_proc not in (None, 1, np):
        raise ValueError(f"np is {np}, but num_proc is {num_proc}. Give only num_proc.")
    least = _under_either_name("min", min_num_proc, min_np)
    size = num_proc if np is None else np
    values = {
        # The default of 1 cannot be told from a 1 that was given, and must not contradict.
        "num-proc": least if size == 1 and least else size,
        "min-num-proc": least,
        "max-num-proc": _under_either_name("max", max_num_proc, max_np),
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "host-discovery-script": host_discovery_script,
        "hosts": _with_commas(hosts),
        "hostfile": hostfile,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interface": _with_commas(network_interface),
        "network-interfaces": _with_commas(network_interfaces),
    }
    switches = {
        "gloo": use_gloo,
        "mpi": use_mpi,
        "verbose": verbose,
        "disable-cache": disable_cache,
    }
    words = [f"--{name}={value}" for name, value in values.items() if value is not None]
    words += [f"--{name}" for name, value in switches.items() if value]
    if cooldown_range is not None:
        if len(cooldown_range) != 2:
            raise ValueError(f"cooldown_range is {cooldown_range!r}, but must be two numbers.")
        words += ["--blacklist-cooldown-range", *map(str, cooldown_range)]
    words += ["--", os.fspath(executable or sys.executable), "-m", f"{__package__}.rank"]
    task = pack(func, args, kwargs or {})
    return _run_job(_plan(words), task)


def _under_either_name(bound: str, new: int | None, old: int | None) -> int | None:
    if None not in (new, old) and new != old:
        raise ValueError(f"{bound}_np is {old}, but {bound}_num_proc is {new}. Give only one.")
    return old if new is None else new


def _with_commas(items: str | Sequence[str] | None) -> str | None:
    return (items if isinstance(items, str) else ",".join(items)) if items else None


def _plan(words: list[str]) -> Plan:
    try:
        with HOROVODRUN.make_context(HOROVODRUN.name, words) as context:
            return make_plan(given_flags(context), tags_by_default=True)
    except click.UsageError as error:
        raise ValueError(error.format_message()) from None
    except MpiUnavailable as reason:
        raise RuntimeError(str(reason)) from None


def _run_job(plan: Plan, task: Sequence[bytes]) -> list[Any]:
    desk = Desk(task, plan.size)
    listener, endpoint = plan.listen()
    ticket = Ticket(0, plan.size, desk.secret, endpoint, under_mpi=False)
    environment = plan.environment | {CALLER_VARIABLE: ticket.encode()}
    plan = dataclasses.replace(plan, environment=environment, needs_directory=False)
    # In a thread, since a notebook is already running an event loop in this one.
    with (
        listener,
        contextlib.closing(BackgroundLoop(Deadline(math.inf))) as loop,
        open(create_memory_file("finishers"), "w+b") as finishers,
    ):
        loop.start(desk.serve(listener))
        complaint = _run_launcher(plan, finishers.fileno())
        finishers.seek(0)
        order = json.loads(finishers.read() or "[]")
    return desk.results(complaint, order if plan.tolerance else None)


def _run_launcher(plan: Plan, finishers: int) -> str | None:
    """Why the job failed, if it did. The launcher lists in that file the workers that finished."""
    pipe = subprocess.PIPE
    command = [sys.executable, "-m", f"{__package__}.launcher"]
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True, pass_fds=[finishers]
    ) as launcher:
        assert launcher.stdin
        try:
            with contextlib.suppress(BrokenPipeError), launcher.stdin:
                pickle.dump((os.getpid(), plan, finishers), launcher.stdin)
            last_words = _relay_output(launcher)
        except KeyboardInterrupt:
            launcher.send_signal(signal.SIGINT)
            _relay_output(launcher)
            launcher.wait()
            raise
        except BaseException:
            launcher.terminate()
            raise
    if launcher.returncode == 0:
        return None
    last_line = last_words.rstrip().rpartition("\n")[2]
    if last_line.startswith("adaptrun: "):
        return last_line.removeprefix("adaptrun: ")
    return f"its launcher {describe_exit(launcher.returncode)}."


def _relay_output(launcher: subprocess.Popen[bytes]) -> str:
    """Through ``sys``, which is what a notebook shows. Returns the end of the standard error."""
    last_words = ""
    with selectors.DefaultSelector() as pipes:
        for pipe, stream in ((launcher.stdout, sys.stdout), (launcher.stderr, sys.stderr)):
            assert pipe
            encoding = getattr(stream, "encoding", None) or "utf-8"
            decoder = codecs.getincrementaldecoder(encoding)("backslashreplace")
            pipes.register(pipe, selectors.EVENT_READ, (stream, decoder))
        while pipes.get_map():
            for key, _ in pipes.select():
                stream, decoder = key.data
                if not (data := os.read(key.fd, 1 << 16)):
                    pipes.unregister(key.fileobj)
                text = decoder.decode(data, final=not data)
                print(text, end="", file=stream, flush=True)
                if key.fileobj is launcher.stderr:
                    last_words = (last_words + text)[-_REMEMBERED_CHARACTERS:]
    return last_words
