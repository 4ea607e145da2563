"""Starts, restarts and stops this process's engine."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from adaptrain import _joining, _native
from adaptrain._bootstrap import ExchangeFactory, Wiring, mpi_finalizer
from adaptrain._bootstrap.mpi import finalize_at_exit
from adaptrain._bootstrap.rendezvous import Ticket
from adaptrain._exit_status import is_failing, may_be_failing, watch_exit_status
from adaptrain._job import Job
from adaptrain._membership.worker import Worker
from adaptrain._mpi_hook import abort_mpi_after_uncaught_exception
from adaptrain._seat import Seat
from adaptrain._settings import Settings

# Launchers blame the first rank to exit, so a rank that fails because of another waits its turn.
_DEFERENCE_SECONDS = 0.5


class _Process:
    def __init__(self) -> None:
        ticket = Ticket.of_this_process()
        self.mode = ticket.mode if ticket else "fixed"
        self.lock = threading.RLock()
        self.job: Job | None = None
        # The job's, if calls may use it.
        self.session: _native.Session | None = None
        # It outlasts an epoch, since other threads may ask for it during a regrouping.
        self.seat: Seat | None = None
        self.worker: Worker | None = None
        self.has_newcomers = False
        self.started_with: tuple[object, ExchangeFactory | None] = (None, None)
        self.is_forked_child = self.was_cut_short = False


process = _Process()
if process.mode != "fixed":
    # Not only in init(): `sys.exit(main())` has looked the function up by then.
    watch_exit_status()


def start(comm: object = None, exchange: ExchangeFactory | None = None) -> None:
    """Starts the engine unless it is running. The arguments are those of `connect`."""
    with process.lock:
        if process.job is None:
            _begin(Job(Settings.from_environment()), comm, exchange)
            _enter_unless_late()


def initialise(comm: object, prepare: Callable[[], None]) -> None:
    """The program's `init()`. It runs `prepare` once for each job, whoever started the engine.

    If the job's members can change, that is before this process has met them.
    """
    with process.lock:
        job = process.job or _begin(Job(Settings.from_environment()), comm, None)
        if not job.init_was_called:
            with _leaving_on_failure():
                prepare()
            job.init_was_called = True
            _enter_unless_late()


def enter() -> None:
    """Meets the others, if this process has been initialised but has yet to."""
    if process.session is None and not process.is_forked_child:
        with process.lock:
            if (job := process.job) is not None and not job.is_connected:
                assert process.worker
                epoch = _joining.join_epoch(job, process.worker, process.mode)
                process.has_newcomers = epoch.has_newcomers
                process.worker.seat = _take_seat(job, epoch.wiring)
                process.worker.seat.export()
                with _leaving_on_failure():
                    job.unpack(epoch.luggage, epoch.is_as_launched)
                    if epoch.wiring.rank == 0:
                        job.lead(epoch.number)


def restart(prepare: Callable[[], None]) -> None:
    """Like `shutdown` and `initialise`, but in good order even while an error is being handled."""
    with process.lock:
        old, (comm, exchange) = process.job, process.started_with
        assert old
        if exchange is not None:
            raise RuntimeError(
                "The ranks cannot regroup, since they met through torch.distributed. Call "
                "hvd.init() before init_process_group()."
            )
        job = Job(old.settings)
        job.timeline.wanted = old.timeline.wanted
        _end(leaves=True, lingers=False)
        try:
            _begin(job, comm, None)
        except BaseException:
            process.seat = None
            raise
        prepare()
        job.init_was_called = old.init_was_called
        enter()


def shutdown() -> None:
    """Ends the job's communication, for all ranks. Calls that all have made still finish."""
    fails = is_failing()
    _shut_down(leaves=process.mode == "fixed" or not fails, lingers=not fails)


def _begin(job: Job, comm: object, exchange: ExchangeFactory | None) -> Job:
    ticket = Ticket.of_this_process()
    process.mode, process.started_with = ticket.mode if ticket else "fixed", (comm, exchange)
    if ticket is None or process.mode == "fixed":
        _joining.join_fixed(job, comm, exchange, shutdown)
        _take_seat(job, job.wiring)
        if mpi_finalizer():
            finalize_at_exit()
        elif job.wiring.size > 1 and "mpi4py.MPI" in sys.modules:
            abort_mpi_after_uncaught_exception()
    else:
        _joining.check_may_change(process.mode, job.settings, comm, exchange)
        if process.is_forked_child:
            raise ValueError("A rank's forked child, such as a data loader, cannot call init().")
        process.worker = process.worker or _joining.enlist(ticket, job.settings)
        process.seat = process.worker.seat
    process.job = job
    # Last in, first out: before the exit handlers of mpi4py and of the frameworks.
    atexit.unregister(_leave_at_exit)
    atexit.register(_leave_at_exit)
    if job.is_connected and job.wiring.rank == 0:
        with _leaving_on_failure():
            job.lead(epoch=0)
    return job


def _enter_unless_late() -> None:
    """The others should not wait while a newcomer loads its data and builds its model."""
    worker = process.worker
    if worker is not None and (worker.has_joined or not worker.is_newcomer):
        try:
            enter()
        except BaseException:
            _shut_down(leaves=False, lingers=False)
            raise


def _take_seat(job: Job, wiring: Wiring) -> Seat:
    process.seat = seat = Seat.of(wiring.rank, wiring.host_of_rank)
    process.session = job.session
    return seat


@contextlib.contextmanager
def _leaving_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception:
        shutdown()
        raise


def _shut_down(*, leaves: bool, lingers: bool) -> None:
    with process.lock:
        if process.job is not None and not process.is_forked_child:
            process.seat = None
            if process.worker and process.job.is_connected:
                # A program that regroups by itself does not say when it has received the state.
                process.worker.has_state = True
            _end(leaves=leaves, lingers=lingers)


def _end(*, leaves: bool, lingers: bool) -> None:
    job, process.job, process.session = process.job, None, None
    assert job
    try:
        job.end(leaves=leaves, lingers=lingers)
    finally:
        process.was_cut_short = job.is_connected and job.session.was_cut_short


def _leave_at_exit() -> None:
    if (worker := process.worker) is None or process.is_forked_child:
        shutdown()
        if process.was_cut_short:
            time.sleep(_DEFERENCE_SECONDS)
        return
    if is_failing():
        worker.hang_up("it has failed")
    # Where results are confirmed, a rank can vanish safely, and a wrong guess would end the job.
    fails = may_be_failing() if process.mode == "carry-on" else is_failing()
    try:
        _shut_down(leaves=not fails, lingers=not fails)
    finally:
        worker.hang_up("it is exiting")


def _forget_in_child() -> None:
    """A data loader's copies of the sockets would hide its rank's death from the others."""
    process.lock, process.was_cut_short, process.session = threading.RLock(), False, None
    if process.is_forked_child:
        return
    for owner in (process.job, process.worker):
        if owner is not None:
            process.is_forked_child = True
            owner.forget()


os.register_at_fork(after_in_child=_forget_in_child)
