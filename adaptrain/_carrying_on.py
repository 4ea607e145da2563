"""Takes a job's engine past each lost rank, behind the back of the training thread."""

import contextlib
import threading
import time
from typing import Any

from adaptrain._bootstrap.exchange import name_ranks
from adaptrain._errors import Excluded
from adaptrain._job import Job
from adaptrain._membership.worker import Worker

# A failure that comes straight back, and that no lost rank explains, will do so for ever.
_MOST_RELAPSES = 5


class CarryingOn:
    """Its thread never takes the runtime's lock, since shutdown() may be waiting for a recovery."""

    def __init__(self, job: Job, worker: Worker, worker_of_rank: list[int]) -> None:
        self._job, self._worker, self._worker_of_rank = job, worker, worker_of_rank
        self._rank, self._rank_of = (
            job.wiring.rank,
            {one: r for r, one in enumerate(worker_of_rank)},
        )
        self._recovering = threading.Lock()
        self._is_stopping = False
        self._relapses, self._failed_at = 0, time.monotonic()
        self._thread = threading.Thread(target=self._watch, name="adaptrain-recovery", daemon=True)

    def start(self) -> None:
        self._job.before_destruction, self._job.after_destruction = self._stop, self._finish
        self._thread.start()

    def _stop(self, has_stopped: bool) -> None:
        self._is_stopping = True
        if not has_stopped and self._recovering.locked():
            self._worker.leave(for_good=True)
        with self._recovering:
            self._worker.leave()

    def _finish(self) -> None:
        self._thread.join()
        self._job.stop_planner()

    def _watch(self) -> None:
        session = self._job.session
        while failure := session.await_failure():
            with self._recovering:
                if self._is_stopping:
                    return
                try:
                    self._recover(*failure)
                except BaseException as error:
                    # Calls wait for as long as the engine is neither resumed nor given up.
                    self._worker.hang_up(f"its recovery failed: {error!r}")
                    session.give_up(f"{failure[0]} This rank cannot carry on. {error}")
                    return

    def _recover(self, reason: str, silent_ranks: list[int], standing: list[Any]) -> None:
        job, before = self._job, self._job.session.live_ranks
        job.wiring.close()
        self._count_relapse()
        job.stop_planner()
        self._worker.silent = [self._worker_of_rank[rank] for rank in silent_ranks]
        epoch = self._worker.meet(job.settings, standing, self._settle)
        job.wiring = epoch.wiring
        job.session.resume(job.wiring)
        live = job.session.live_ranks
        if gone := set(before).difference(live):
            self._relapses = 0
        if self._rank == live[0]:
            # One that has shut down may well have finished. If it fails, the launcher says so.
            lost = [rank for rank in gone if self._worker_of_rank[rank] not in epoch.leavers]
            if lost or not gone:
                who = f"without {name_ranks(lost)}" if lost else "with the same ranks"
                job.warn(f"the job carries on {who}. {reason}")
            # At exit no thread may be started, and no plan is needed.
            with contextlib.suppress(RuntimeError):
                job.start_planner(at_once=False)

    def _count_relapse(self) -> None:
        last, self._failed_at = self._failed_at, time.monotonic()
        is_soon = self._failed_at - last < self._job.settings.failure_timeout_seconds / 2
        self._relapses = self._relapses + 1 if is_soon else 0
        if self._relapses > _MOST_RELAPSES:
            raise Excluded(f"It has failed {self._relapses} times in a row with the same ranks.")

    def _settle(self, standings: dict[int, Any]) -> list[Any]:
        self._job.session.settle({self._rank_of[one]: standings[one] for one in standings})
        return []
