"""Jobs made of some of the launched ranks, or that meet through another library."""

import concurrent.futures
import secrets
import threading

import numpy as np
import pytest

from adaptrain._bootstrap import connect
from adaptrain._bootstrap.meeting import parse_ranks
from adaptrain._settings import Settings

# Who is at the other end of each socket, by the launcher's rank.
MEET = """
        def meet(comm):
            wiring = connect(comm, hostname="aabb"[rank])
            links = wiring.local_sockets | {
                peer: data for peer, (_, data) in wiring.remote_sockets.items()
            }
            for link in links.values():
                link.sendall(bytes([rank]))
            heard = {peer: link.recv(1)[0] for peer, link in links.items()} | {wiring.rank: rank}
            wiring.close()
            return [[heard[peer] for peer in range(wiring.size)], bool(wiring.mpi)]
"""


@pytest.mark.parametrize("start", ["--gloo", "--mpi", "mpirun"])
def test_lists_of_ranks_make_jobs_one_after_another(run, start):
    source = """
        part = [3, 0, 1]
        report([
            meet(part) if rank in part else error_of(part),
            meet([]),
            meet([rank % 2, rank % 2 + 2]),
            meet([rank]),
            meet([3, 2, 1, 0]),
            error_of([0, 1, 2, 3][::-1] if rank else [1, 0, 2, 3]),
        ])
    """
    mpi = start != "--gloo"

    for rank, (part, everyone, half, alone, backwards, error) in enumerate(
        run(start, 4, MEET + source)
    ):
        outsider = "ValueError: Rank 2 called init(comm=[3, 0, 1]), but is not in that list."
        assert part == (outsider if rank == 2 else [[3, 0, 1], start == "mpirun"])
        assert everyone == [[0, 1, 2, 3], mpi]
        assert half == [[rank % 2, rank % 2 + 2], mpi]
        assert alone == [[rank], False]
        assert backwards == [[3, 2, 1, 0], mpi]
        assert error.startswith("ValueError: init()'s comm must be the same on all ranks")


@pytest.mark.parametrize("start", ["--mpi", "mpirun"])
def test_a_rank_that_is_not_listed_may_leave(run, start):
    outsider = "report(None)" if start == "--mpi" else "report(error_of([0, 2]) and None)"
    source = f"""
        if rank == 1:
            atexit.unregister(finalize)
            {outsider}
        else:
            report(meet([0, 2])[0])
    """

    assert run(start, 3, MEET + source) == [[0, 2], None, [0, 2]]


@pytest.mark.parametrize("start", ["--gloo", "mpirun"])
def test_waiting_for_a_listed_rank_times_out(run, start):
    source = """
        connect().close()
        atexit.unregister(finalize)
        time.sleep(600 * rank)
        connect([1, 0], start_timeout_seconds=1)
    """
    awaited = "ranks 0 and 1" if start == "mpirun" else "rank 1"

    assert f"waited 1 s for {awaited} to call init(" in run(start, 2, source, status=1)


@pytest.mark.parametrize("start", ["--mpi", "mpirun"])
def test_disjoint_communicators_each_run_a_job(run, start):
    source = """
        from mpi4py import MPI
        half = MPI.COMM_WORLD.Split(rank % 2, -rank)
        most = MPI.COMM_WORLD.Split(MPI.UNDEFINED if rank == 0 else 0)
        report([meet(half), meet(most) if rank else error_of(most), meet(MPI.COMM_WORLD)])
    """

    for rank, (half, most, everyone) in enumerate(run(start, 4, MEET + source)):
        assert half == [[rank % 2 + 2, rank % 2], True]
        assert most == [[1, 2, 3], True] if rank else "is not a member" in most
        assert everyone == [[0, 1, 2, 3], True]


@pytest.mark.parametrize("start", ["--gloo", "mpirun"])
def test_the_engine_runs_on_one_list_after_another(run, start):
    source = """
        import numpy as np, adaptrain as hvd
        atexit.unregister(finalize)
        os.environ["HOROVOD_HOSTNAME"] = "abba"[rank]
        seen = []
        for ranks in ([rank % 2 + 2, rank % 2], None, [3, 1, 2]):
            try:
                hvd.init(comm=ranks)
            except ValueError:
                continue
            seen.append(hvd.allgather(np.array([rank])).tolist())
            assert hvd.local_size() == 1 + (3 - rank in seen[-1])
            assert hvd.mpi_threads_supported() == hvd.mpi_enabled() == (not ticket)
            assert hvd.gloo_enabled() == bool(ticket)
            hvd.shutdown()
        report(seen)
    """

    for rank, seen in enumerate(run(start, 4, source)):
        assert seen == [[rank % 2 + 2, rank % 2], [0, 1, 2, 3], [3, 1, 2]][: 3 if rank else 2]


@pytest.mark.usefixtures("mpi")
def test_a_communicator_is_refused_in_a_job_without_mpi(run):
    source = """
        from mpi4py import MPI
        # Open MPI leaves this behind when no mpirun started it.
        _bootstrap.segments.unlink_mapped_segments(os.getpid(), ("sm_segment.",))
        report(error_of(MPI.COMM_WORLD))
    """

    for error in run("--gloo", 2, source):
        assert "each rank would train alone" in error


@pytest.mark.parametrize("comm", [[2, 0], (2, 0), range(2, -1, -2), np.array([2, 0])])
def test_ranks_may_come_in_any_sequence(comm):
    assert parse_ranks(comm, 3) == [2, 0]


@pytest.mark.parametrize(
    ("comm", "cause"),
    [
        ([0, 1], "lists rank 1, but the ranks that were started go from 0 to 0"),
        ([-1], "lists rank -1"),
        ([0, 0], "lists a rank twice"),
        ([0.0], r"a list of ranks, but is \[0.0\]"),
        ("0", "a list of ranks, but is '0'"),
        (0, "a list of ranks, but is 0"),
    ],
)
def test_a_bad_list_is_refused_with_the_cause(comm, cause):
    with pytest.raises(ValueError, match=cause):
        connect(Settings(), comm)


class ThreadExchange:
    def __init__(self, rank, slots, barrier, secret):
        self.rank, self.size, self.secret = rank, len(slots), secret
        self._slots, self._barrier = slots, barrier
        self.closed = False

    def allgather(self, step, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values

    def close(self):
        self.closed = True


def connect_threads(hosts, secret):
    slots, barrier = [None] * len(hosts), threading.Barrier(len(hosts), timeout=30)
    exchanges = [ThreadExchange(rank, slots, barrier, secret) for rank in range(len(hosts))]

    def join(host, exchange):
        return connect(Settings(hostname=host), exchange=lambda deadline: exchange)

    try:
        with concurrent.futures.ThreadPoolExecutor(len(hosts)) as pool:
            # Not map(), which at the first error cancels the ranks that have yet to start.
            ranks = [pool.submit(join, *pair) for pair in zip(hosts, exchanges, strict=True)]
        return [rank.result() for rank in ranks]
    finally:
        assert all(exchange.closed for exchange in exchanges)


def test_ranks_can_meet_through_another_library():
    wirings = connect_threads("aba", secrets.token_bytes(32))
    peers = [(sorted(one.local_sockets), sorted(one.remote_sockets)) for one in wirings]
    wirings[2].remote_sockets[1][1].sendall(b"x")
    heard = wirings[1].remote_sockets[2][1].recv(1)
    for wiring in wirings:
        wiring.close()

    assert peers == [([2], [1]), ([], [0, 2]), ([0], [1])]
    assert heard == b"x"


def test_another_library_must_bring_a_real_secret():
    with pytest.raises(ValueError, match="at least 16 bytes"):
        connect_threads("ab", b"")
