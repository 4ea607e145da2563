"""A job whose ranks keep their numbers, and do without those that are lost."""

from collections.abc import Sequence

from adaptrain.launch._job.job import Job
from adaptrain.launch._job.tolerant import Tolerant
from adaptrain.launch._job.workers import Worker


class CarryOn(Tolerant):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._ranks: list[Worker] = []

    async def run(self) -> None:
        plan = self._job.plan
        self._job.begin(plan.size)
        if not self._job.is_ending:
            self._ranks = [
                self._workers.start(one.host) for one in plan.placements for _ in one.ranks
            ]
            await self._stop_holding_seats()

    def _lineup(self) -> Sequence[Worker]:
        return self._ranks

    def _name(self, worker: Worker) -> str:
        return f"rank {worker.id} on {worker.hostname}"

    def _make_up_for(self, worker: Worker) -> str:
        if worker.id:
            return ""
        return "Warning: what the script does only on rank 0, such as saving, no longer happens."

    def _can_grow(self) -> bool:
        return False
