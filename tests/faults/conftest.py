import contextlib
from pathlib import Path

import pytest

from adaptrain.launch._bench.faults.watched_job import WatchedJob
from adaptrain.launch._testbed import unavailable_reason

FAILURE_TIMEOUT_SECONDS = 2


class SteppedJob(WatchedJob):
    """Runs trainer.py only as far as a test allows, so that each fault has its step."""

    steps = 20

    def __init__(self, folder, hosts):
        super().__init__(hosts, FAILURE_TIMEOUT_SECONDS)
        self.endings = folder

    def run_to(self, number, hosts):
        """Returns the workers by host, once they have all finished that step together."""
        self.journal.allow(number)

        def finished():
            return {
                worker.steps[-1].host: worker
                for worker in self.journal.workers
                if worker.steps
                and (worker.steps[-1].number, worker.steps[-1].hosts) == (number, hosts)
            }

        self.wait_until(lambda: sorted(finished()) == hosts, f"step {number} among {hosts}")
        return finished()

    def strike_in_next_step(self, victim, event):
        """The others have been let into that step's allreduce, and the victim has not."""
        self.journal.allow(victim.steps[-1].number + 1, but=victim)
        self.strike(victim, event)

    def ending(self, host):
        return (self.endings / f"host{host}").read_text()


@pytest.fixture
def start_job(tmp_path):
    if reason := unavailable_reason():
        pytest.skip(reason)
    trainer = Path(__file__).with_name("trainer.py")

    def start(mode, hosts, *options):
        job = jobs.enter_context(SteppedJob(tmp_path, hosts))
        jobs.callback(lambda: print(job.output))
        job.start(mode, [str(trainer), str(job.steps), str(tmp_path), mode.value], options)
        return job

    with contextlib.ExitStack() as jobs:
        yield start
