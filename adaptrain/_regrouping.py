"""What the elastic interface needs of the runtime."""

from adaptrain import _lifetime, _registration, _runtime
from adaptrain._lifetime import enter as enter
from adaptrain._lifetime import process
from adaptrain._membership.messages import NO_CHANGE
from adaptrain._runtime import is_waiting as is_waiting


def regroup() -> None:
    """Leaves the present epoch, failed or not, and returns in the next one.

    A worker that is dismissed raises SystemExit(0), and one that is out raises Excluded. Outside an
    elastic job this is shutdown() and init() with the same members and process sets.
    """
    if is_waiting():
        return enter()
    _runtime.session()  # Says so if there is none.
    return _lifetime.restart(_registration.restorer())


def pending_change() -> int:
    """What the launcher has announced in this epoch: 0 nothing, 1 only removals, 2 additions."""
    return process.worker.pending_change if process.worker else NO_CHANGE


def has_newcomers() -> bool:
    """Whether a member came into this epoch without the state. All ranks agree on it."""
    return process.has_newcomers


def is_newcomer() -> bool:
    """Whether this process has missed the job's first epoch."""
    return process.worker is not None and process.worker.is_newcomer


def state_received() -> None:
    """From now on, the job could go on from this process's state."""
    if process.worker and process.worker.has_joined:
        process.worker.has_state = True


def state_outdated() -> None:
    """Until it is synced again, this process is ranked behind those that have the state."""
    if process.worker:
        process.worker.has_state = False
