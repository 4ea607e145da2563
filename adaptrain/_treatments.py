"""Checks what a call asks for, apart from its tensors."""

import contextlib
from collections.abc import Iterator

from adaptrain._native import ALLREDUCE, BROADCAST, REDUCESCATTER, Treatment
from adaptrain._process_sets import ProcessSet, engine_id, global_process_set, members
from adaptrain._reduce_ops import SUPPORTED_OPS, Average, Sum, choose_op
from adaptrain._runtime import session, size

# The global set's allreduces without scale factors, by `op`.
UNSCALED = {op: Treatment(ALLREDUCE, choose_op(op), 0, 1.0, 1.0) for op in (None, *SUPPORTED_OPS)}


def make_treatment(
    collective: int,
    name: str | None,
    process_set: ProcessSet,
    op: int | None = Sum,
    average: bool | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    root_rank: int = 0,
    with_joined: bool = False,
) -> Treatment:
    session()  # A newcomer to an elastic job joins here. Until then its size is a guess.
    set_id = engine_id(process_set)
    try:
        op = choose_op(op, average)
        if collective == REDUCESCATTER:
            check_scatter_op(op)
        if collective == BROADCAST:
            _check_root(root_rank, process_set)
        scales = float(prescale), float(postscale)
        return Treatment(collective, op, int(root_rank), *scales, set_id, with_joined)
    except Exception as error:
        reject(collective, name, process_set, error)
        raise


def check_scatter_op(op: int) -> None:
    if op not in (Average, Sum):
        raise ValueError(f"op is {op}, but reducescatter offers only Average and Sum.")


def _check_root(root_rank: int, process_set: ProcessSet) -> None:
    if root_rank not in range(size()):
        raise ValueError(f"root_rank is {root_rank!r}, but the ranks are 0 to {size() - 1}.")
    if process_set is not global_process_set and root_rank not in members(process_set):
        raise ValueError(
            f"root_rank is {root_rank}, which is not in {process_set!r}. Pass the root's rank in "
            "the job, and not its place in the set."
        )


def reject(collective: int, name: object, process_set: ProcessSet, error: Exception) -> None:
    """Has the other ranks' call fail too. It would otherwise pair with this rank's next one."""
    if isinstance(name, str | None):
        reason = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
        # Before init(), or outside the set, there is nobody to tell.
        with contextlib.suppress(ValueError):
            session().reject(name or "", collective, reason, engine_id(process_set))


@contextlib.contextmanager
def rejecting(collective: int, name: object, process_set: ProcessSet) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reject(collective, name, process_set, error)
        raise
