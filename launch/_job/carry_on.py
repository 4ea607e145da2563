"""A job whose ranks keep their numbers, and do without those that are lost."""

from adaptrain.launch._job.tolerant import Tolerant
from adaptrain.launch._job.workers import Worker


class CarryOn(Tolerant):
    async def run(self) -> None:
        plan = self._job.plan
        self._job.begin(plan.size)
        if self._job.is_ending:
            return
        for placement in plan.placements:
            for _ in placement.ranks:
                self._workers.start(placement.host)
        await self._stop_holding_seats()

    def _make_up_for(self, worker: Worker) -> str:
        # One that is lost before the first epoch has no rank: the others are numbered without it.
        if worker.rank != 0:
            return ""
        return "Warning: what the script does only on rank 0, such as saving, no longer happens."

    def _can_grow(self) -> bool:
        return False
