"""The launcher's side of a running job.

A ``Job`` has what every mode needs: output, child processes, the supervisors' connections and the
ending. What to start, and what a rank's failure means, is up to the mode's policy.
"""

from collections.abc import Callable
from typing import NoReturn

from adaptrain.launch import _processes
from adaptrain.launch._job.carry_on import CarryOn
from adaptrain.launch._job.elastic import Elastic
from adaptrain.launch._job.fixed import Fixed
from adaptrain.launch._job.job import Job, Policy
from adaptrain.launch._plan import Plan

_POLICIES: dict[str, Callable[[Job], Policy]] = {
    "fixed": Fixed,
    "elastic": Elastic,
    "carry-on": CarryOn,
}


def launch(plan: Plan, report: Callable[[list[int]], object] | None = None) -> NoReturn:
    """Runs the job, and exits with its status.

    ``report`` is given the workers that finished, in the order of their last ranks.
    """
    listener, endpoint = plan.listen()

    async def run() -> int:
        job = Job(plan, endpoint)
        policy = _POLICIES[plan.mode](job)
        status = await job.run(listener, policy)
        if report:
            report(policy.finishers())
        return status

    _processes.run_guarded(run, new_session=True)
