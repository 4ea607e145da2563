"""Starts the engine for a group, or finds it running, and stops it when no rank needs it."""

import functools
import multiprocessing.util
import os
import weakref
from dataclasses import dataclass, field

import torch.distributed as dist
from adaptrain import _runtime
from adaptrain._bootstrap.exchange import name_ranks
from adaptrain._bootstrap.rendezvous import TICKET_VARIABLE, Ticket
from adaptrain._errors import HorovodInternalError
from adaptrain._native import Session
from adaptrain.torch.distributed._channel import Channel
from adaptrain.torch.distributed._store import StoreExchange

_STARTED_BY_INIT = "init"


@dataclass
class Engine:
    """This process's engine, as the groups see it."""

    session: Session
    # The same on all ranks that the engine connects, and on no others.
    job: str
    # The default group of another backend, if there was one when the engine started.
    started_under: weakref.ref[dist.ProcessGroup] | None = None
    channels: set[Channel] = field(default_factory=set)
    process: int = field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        _runtime.at_shutdown(self._close_channels)
        _runtime.linger_at_shutdown()
        _shut_down_at_exit_of(self.process)

    def is_running(self) -> bool:
        return (
            self.process == os.getpid()
            and _runtime.is_initialized()
            and _runtime.session() is self.session
        )

    def has_outlived_its_world(self) -> bool:
        """Other backends do not say when they are destroyed."""
        if self.started_under is None:
            return False
        return not dist.is_initialized() or self.started_under() is not dist.group.WORLD

    def release(self, *, in_good_order: bool = True) -> None:
        """Stops the engine, unless the script also uses it through Horovod's interface."""
        if self.is_running() and not _runtime.init_was_called():
            if not in_good_order:
                _runtime.give_up_on_peers()
            _runtime.shutdown()

    def _close_channels(self) -> None:
        while self.channels:
            self.channels.pop().close()


_engine: Engine | None = None


def require_fixed_ranks(interface: str) -> None:
    """DistributedDataParallel divides by a world size of its own, which nothing can change."""
    if (mode := _runtime.mode()) != "fixed":
        job = "an elastic job" if mode == "elastic" else "a job with --carry-on"
        raise RuntimeError(
            f"adaptrain cannot serve {interface} in {job}: it counts on a number of ranks that "
            "never changes, so gradients would be wrong after a loss. Use "
            "adaptrain.torch.DistributedOptimizer, or start the job with a plain -np."
        )


def connect(exchange: StoreExchange) -> tuple[Engine, list[int]]:
    """The engine that connects a new group's members, and their ranks in it. Collective."""
    global _engine
    if _engine is not None and _engine.has_outlived_its_world():
        _engine.release()
    if _engine is None or not _engine.is_running():
        running = _runtime.is_initialized()
        _engine = Engine(_runtime.session(), _STARTED_BY_INIT) if running else None

    places = exchange.allgather("create the group", _engine and (_engine.job, _runtime.rank()))
    if any(places):
        _check_one_job(places)
    if _engine is None:
        # The launcher's secret never crosses the network, and its job may negotiate over MPI.
        launched = all(exchange.allgather("create the group", _was_launched_as(exchange)))
        _runtime.start(exchange=None if launched else lambda _deadline: exchange)
        world = None if dist.group.WORLD is None else weakref.ref(dist.group.WORLD)
        _engine = Engine(_runtime.session(), exchange.meeting, world)
        places = [(_engine.job, rank) for rank in range(exchange.size)]

    return _engine, [rank for _, rank in places]


def _was_launched_as(exchange: StoreExchange) -> bool:
    """Whether adaptrun started this very process, with its rank and size in the group."""
    if TICKET_VARIABLE not in os.environ or multiprocessing.parent_process() is not None:
        return False
    ticket = Ticket.decode(os.environ[TICKET_VARIABLE])
    return (ticket.rank, ticket.size) == (exchange.rank, exchange.size)


def _check_one_job(places: list[tuple[str, int] | None]) -> None:
    started = [place for place in places if place]
    if len(started) < len(places):
        running = name_ranks(rank for rank, place in enumerate(places) if place)
        fault = f"adaptrain is already running on the group's {running}, but not on the others"
    elif len({job for job, _ in started}) > 1 or len({rank for _, rank in started}) < len(places):
        fault = "adaptrain is already running on the group's ranks, but as separate jobs"
    else:
        return
    raise HorovodInternalError(
        f"{fault}. A process has one engine, which connects the ranks that first used it. Create "
        'an "adaptrain" group of all ranks before any smaller one, and before hvd.init().'
    )


@functools.cache
def _shut_down_at_exit_of(_process: int) -> None:
    if multiprocessing.parent_process() is not None:
        # A child that multiprocessing has forked may never run atexit's handlers.
        multiprocessing.util.Finalize(None, _runtime.shutdown, exitpriority=0)
