"""With neither mode, a rank that dies, freezes or is cut off ends the job, and is named."""

import pytest

from adaptrain.launch._bench.cases import Event, Mode


@pytest.mark.parametrize(
    ("event", "rank", "starter"),
    [(Event.KILL, 0, "--gloo"), (Event.FREEZE, 0, "--gloo"), (Event.CUT, 1, "--mpi")],
    ids=["kill", "freeze", "cut"],
)
def test_the_job_ends_and_names_the_rank(start_job, request, event, rank, starter):
    if starter == "--mpi":
        request.getfixturevalue("mpi")
    job = start_job(Mode.FIXED, [1, 2, 3], starter)
    workers = job.run_to(3, [1, 2, 3])

    job.strike_in_next_step(workers[rank + 1], event)

    assert job.await_exit() != 0
    verdict = job.output.splitlines()[-1]
    assert verdict.startswith("adaptrun: ")
    assert f"rank {rank} on host{rank + 1}" in verdict
    job.journal.read(0)
    assert [(one.has_ended, one.steps[-1].number) for one in workers.values()] == [(True, 3)] * 3
