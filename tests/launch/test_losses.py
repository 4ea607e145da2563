"""What the launcher makes of a lost rank in a job that carries on, and of a silent one in any."""

import socket

import pytest

HOST = socket.gethostname()

# Ranks end in the order of their arguments, each once the launcher has dealt with the one before.
IN_TURN = """
order = [tuple(map(int, word.split(":"))) for word in sys.argv[1:]]
ranks = [one for one, _ in order]
if rank not in ranks:
    time.sleep(600)
for earlier in ranks[: ranks.index(rank)]:
    while not any(
        f"worker {earlier} on" in line and "exited" in line
        for line in pathlib.Path("log").read_text().splitlines()
    ):
        time.sleep(0.02)
sys.exit(dict(order)[rank])
"""


@pytest.mark.parametrize(
    ("flags", "order", "status", "words"),
    [
        ([], "1:7 0:0 2:0", 0, f"worker 1 on {HOST}: it exited with status 7. 2 ranks go on.\n"),
        ([], "1:0 2:0 0:7", 7, f"lost worker 0 on {HOST}: it exited with status 7.\n"),
        ([], "1:7 2:8 0:9", 9, "status 9. No rank is left.\n"),
        (["--min-np", "2"], "1:7 2:8", 8, "That leaves 1 rank for good, and --min-np is 2.\n"),
    ],
    ids=["one lost", "fails at the end", "all lost", "too few"],
)
def test_the_status_is_that_of_the_ranks_that_remained(adaptrun, flags, order, status, words):
    command = [*adaptrun.script(IN_TURN), *order.split()]
    log = adaptrun.folder / "log"

    with log.open("w") as errors:
        process = adaptrun.start(
            "--carry-on", "--verbose", "-np", "3", *flags, *command, stderr=errors
        )

    assert adaptrun.finish(process).returncode == status
    assert words in log.read_text()
    assert adaptrun.processes() == []


def test_the_loss_of_rank_0_brings_a_warning_whichever_worker_that_is(adaptrun):
    adaptrun.program("ssh", "exit 255")
    command = adaptrun.script("""
        import adaptrain as hvd
        hvd.init()
        hvd.barrier()
        if hvd.rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.barrier()
        print(hvd.rank(), hvd.size())
    """)

    result = adaptrun.run("--carry-on", "-H", "me@far,localhost:2", *command)

    assert (result.returncode, result.stdout) == (0, "1 2\n"), result.stderr
    assert "lost worker 0 on me@far: ssh to me@far exited with status 255" in result.stderr
    assert result.stderr.count("Warning") == 1
    assert (
        f"lost rank 0 (worker 1) on {HOST}: it was killed by SIGKILL. 1 rank goes on. Warning: "
        "what the script does only on rank 0, such as saving, no longer happens.\n"
    ) in result.stderr


def test_a_killed_supervisor_costs_only_its_rank_and_that_ranks_descendants(adaptrun):
    command = adaptrun.script("""
        import psutil
        if rank == 1:
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            pathlib.Path("draft").write_text(str(daemon.pid))
            os.rename("draft", "daemon")
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        while not os.path.exists("daemon") or psutil.pid_exists(int(open("daemon").read())):
            time.sleep(0.02)
    """)

    result = adaptrun.run("--carry-on", "-np", "2", *command)

    assert result.returncode == 0
    assert f"lost worker 1 on {HOST}: its supervisor was killed" in result.stderr


FALLS_SILENT = """
import adaptrain as hvd
hvd.init()
hvd.barrier()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if rank == 1:
    {}
try:
    hvd.barrier()
finally:
    time.sleep(600)
"""


def test_a_frozen_rank_ends_a_fixed_job_and_is_named(adaptrun):
    command = adaptrun.script(FALLS_SILENT.format("os.kill(os.getpid(), signal.SIGSTOP)"))

    result = adaptrun.run("--gloo", "-np", "2", "--gloo-timeout-seconds", "2", *command)

    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"adaptrun: rank 1 on {HOST} fell silent")
    assert adaptrun.processes() == []


def test_a_fixed_job_does_not_wait_for_a_host_that_is_cut_off(adaptrun, cluster, mode):
    cluster(2)
    cut = "from adaptrain.launch._testbed import set_host_link; set_host_link(1, False)"
    command = adaptrun.script(FALLS_SILENT.format(cut))

    result = adaptrun.run(mode, "-H", "host0,host1", "--gloo-timeout-seconds", "2", *command)

    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("adaptrun: rank 1 on host1 fell silent")
