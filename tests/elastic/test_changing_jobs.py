"""Real jobs that lose and gain ranks. Faults are placed by worker, whose number never changes."""

import json
import subprocess
import textwrap

import torch
from torch import nn
from torch.testing import assert_close

WORKER = """
worker = json.loads(os.environ["_ADAPTRAIN_RENDEZVOUS"])["rank"]

def die():
    pathlib.Path(f"killed.{worker}").touch()
    os.kill(os.getpid(), signal.SIGKILL)

def report(**facts):
    pathlib.Path(f"report.{worker}").write_text(json.dumps(facts))
"""


def run_job(adaptrun, flags, source):
    """The launcher's result, the workers that killed themselves, and the others' reports."""
    launcher = adaptrun.start(*flags, *adaptrun.script(WORKER + textwrap.dedent(source)))
    # Longer than the fixture would wait: a replacement imports PyTorch after all others have.
    output = launcher.communicate(timeout=170)
    result = subprocess.CompletedProcess(launcher.args, launcher.returncode, *output)
    killed = sorted(int(path.suffix[1:]) for path in adaptrun.folder.glob("killed.*"))
    reports = {
        int(path.suffix[1:]): json.loads(path.read_text())
        for path in sorted(adaptrun.folder.glob("report.*"))
    }
    return result, killed, reports


def test_pytorch_outlives_two_kills_and_takes_in_a_replacement(adaptrun):
    result, killed, reports = run_job(
        adaptrun,
        ["-np", "4", "--min-np", "3", "--max-np", "4", "-H", "localhost:5"],
        """
        import horovod.torch as hvd, torch
        from torch import nn

        hvd.init()
        torch.manual_seed(worker)
        model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.01))
        sampler = hvd.elastic.ElasticSampler(range(100))
        loader = torch.utils.data.DataLoader(range(100), 2, sampler=sampler)
        state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, batches=[])
        starts = []

        @hvd.elastic.run
        def train(state):
            starts.append([len(state.batches), hvd.size(), os.getpid()])
            sampler.set_epoch(0)
            for index, batch in enumerate(loader):
                state.batches.append(hvd.allgather(batch).tolist())
                inputs = batch.double()[:, None] / 50
                optimizer.zero_grad()
                (model(inputs) - inputs.sin()).square().mean().backward()
                optimizer.step()
                sampler.record_batch(index, 2)
                if len(state.batches) % 2 == 0:
                    state.commit()

        def near_end_of_backward(gradient):
            if worker == 0 and len(state.batches) == 6:  # The fifth step is not committed.
                die()

        model[0].weight.register_hook(near_end_of_backward)
        state.register_reset_callbacks([lambda: worker == 1 and die()])
        train(state)
        weights = [one.tolist() for one in model.parameters()]
        report(starts=starts, pid=os.getpid(), batches=state.batches, weights=weights)
        """,
    )

    assert result.returncode == 0, result.stderr
    assert (killed, list(reports)) == ([0, 1], [2, 3, 4])
    for worker, report in reports.items():
        starts = [[0, 4, report["pid"]], [4, 3, report["pid"]]]
        assert report["starts"] == (starts if worker < 4 else starts[1:])
        assert (report["weights"], report["batches"]) == (
            reports[2]["weights"],
            reports[2]["batches"],
        )
    assert "adaptrain: reset to size 3, going on from the last commit." in result.stderr

    batches = reports[2]["batches"]
    samples = [sample for batch in batches for sample in batch]
    assert sorted(samples[:100]) == list(range(100))
    assert len(samples) == 100 + 1  # The last 68 are padded for three ranks.

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in batches:
        inputs = torch.tensor(batch).double()[:, None] / 50
        optimizer.zero_grad()
        (model(inputs) - inputs.sin()).square().mean().backward()
        optimizer.step()
    assert_close(
        reports[2]["weights"], [one.tolist() for one in model.parameters()], rtol=0, atol=1e-10
    )


def test_hosts_come_and_go_without_a_rollback(adaptrun):
    (adaptrun.folder / "hosts").write_text("localhost:2")
    result, _, reports = run_job(
        adaptrun,
        ["-np", "2", "--min-np", "1", "--max-np", "3", "--host-discovery-script", "cat hosts"],
        """
        import adaptrain as hvd
        from adaptrain._regrouping import pending_change

        hvd.init()
        state = hvd.elastic.ObjectState(step=0, own=None)
        starts, sizes = [], []
        state.register_reset_callbacks([lambda: sizes.append(int(hvd.allreduce(1, op=hvd.Sum)))])

        def offer(slots):
            if hvd.rank() == 0:
                pathlib.Path("next").write_text(f"localhost:{slots}")
                os.replace("next", "hosts")
            while not pending_change():
                time.sleep(0.01)

        @hvd.elastic.run
        def warm_up(state):
            return "warm"

        @hvd.elastic.run
        def train(state):
            starts.append([state.step, hvd.size(), state.own])
            state.own = worker
            state.step += 1
            if state.step == 1:
                offer(3)
                # Rank 0 would miss this step, so the newcomer has to wait for it.
                if worker == 1:
                    state.commit()
                hvd.join()
                state.step = 10
                state.commit()
            elif state.step == 11:
                offer(2)
                state.check_host_updates()

        try:
            warmth = warm_up(state)
            train(state)
        finally:
            report(starts=starts, sizes=sizes, warmth=warmth)
        """,
    )

    assert result.returncode == 0, result.stderr
    for worker in (0, 1):
        # A newcomer makes all take rank 0's values, and a removal does not.
        starts = [[0, 2, None], [10, 3, 0], [11, 2, worker]]
        assert reports[worker] == {"starts": starts, "sizes": [3, 2], "warmth": "warm"}
    assert reports[2] == {"starts": [[10, 3, 0]], "sizes": [3], "warmth": None}


def test_a_newcomer_never_goes_on_from_half_a_state(adaptrun):
    result, killed, reports = run_job(
        adaptrun,
        ["-np", "2", "--min-np", "1", "--max-np", "2", "-H", "localhost:3"],
        """
        import adaptrain as hvd

        class TwoParts(hvd.elastic.ObjectState):
            def sync(self):
                super().sync()
                if worker == 0 and 2 in workers:
                    die()
                hvd.barrier()

        @hvd.elastic.run
        def train(state):
            if worker == 1:
                die()
            if worker == 2:
                report(step=state.step)
                return
            while True:
                state.step += 1
                state.commit()
                time.sleep(0.01)

        hvd.init()
        state, workers = TwoParts(step=0), []
        state.register_reset_callbacks([lambda: workers.extend(hvd.allgather_object(worker))])
        train(state)
        """,
    )

    assert (killed, reports) == ([0, 1], {})
    assert result.returncode != 0
    assert "state" in result.stderr.splitlines()[-1], result.stderr


def test_a_job_that_carries_on_needs_no_reset_and_syncs_without_rank_0(adaptrun):
    result, killed, reports = run_job(
        adaptrun,
        ["--carry-on", "-np", "3"],
        """
        import adaptrain as hvd

        @hvd.elastic.run
        def train(state):
            starts.append(state.own)
            state.own = worker
            if worker == 0:
                die()
            state.commit()
            return int(hvd.allreduce(1, op=hvd.Sum))

        hvd.init()
        state, starts = hvd.elastic.ObjectState(own=worker), []
        report(sums=[train(state), train(state)], starts=starts)
        """,
    )

    assert result.returncode == 0, result.stderr
    assert killed == [0]
    assert reports == {worker: {"sums": [2, 2], "starts": [0, 1]} for worker in (1, 2)}
