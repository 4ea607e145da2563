"""Elastic jobs from the launcher's side: who is started, who is stopped, and what is said."""

import os
import re
import signal
import socket
import textwrap
import time

import psutil
import pytest

import adaptrain as hvd
from adaptrain import elastic
from adaptrain.launch import run

HOST = socket.gethostname()

# Rank 0 shows who took part in each step. The job ends at step `LAST`, or when it sees `stop`.
TRAINING = """
import numpy as np
import adaptrain as hvd
from adaptrain import elastic

worker = json.loads(os.environ["_ADAPTRAIN_RENDEZVOUS"])["rank"]
print("start", worker, os.environ["HOROVOD_ELASTIC"])
hvd.init()

@elastic.run
def train(state):
    while state.step != LAST:
        before_step(worker, state.step)
        rows = hvd.allgather(np.array([[worker, state.step, os.path.exists("stop")]]))
        assert set(rows[:, 1]) == {state.step}
        if rows[:, 2].any():
            break
        state.step += 1
        if hvd.rank() == 0:
            with open("steps", "a") as steps:
                steps.write(f"{state.step} {rows[:, 0].tolist()}\\n")
        time.sleep(0.02)
        state.commit()

train(elastic.ObjectState(step=0))
print("end", worker)
"""

# The same launcher, with less patience for its script.
IMPATIENT = """
from adaptrain.launch import main
from adaptrain.launch._job import discovery
discovery.INTERVAL_SECONDS, discovery.TIMEOUT_SECONDS = 0.05, 2
main()
"""


def training(adaptrun, before_step="pass", last=None, prelude=""):
    body = textwrap.indent(textwrap.dedent(before_step), "    ")
    hook = f"def before_step(worker, step):\n{body}"
    return adaptrun.script("\n".join([textwrap.dedent(prelude), f"LAST = {last}", hook, TRAINING]))


def steps(adaptrun):
    path = adaptrun.folder / "steps"
    return path.read_text().splitlines() if path.exists() else []


class Watched:
    """A job that runs until it is told to stop."""

    def __init__(self, adaptrun, *arguments):
        self._adaptrun, self._log = adaptrun, adaptrun.folder / "log"
        with self._log.open("w") as log:
            self.process = adaptrun.start(*arguments, stderr=log)

    def said(self, words):
        return self._log.read_text().count(words)

    def wait_to_hear(self, words, times=1):
        self._wait(lambda: self.said(words) >= times)

    def wait_for_step_of(self, *workers):
        seen = len(steps(self._adaptrun))
        self._wait(lambda: any(str([*workers]) in one for one in steps(self._adaptrun)[seen:]))

    def stop(self):
        (self._adaptrun.folder / "stop").touch()
        result = self._adaptrun.finish(self.process)
        assert result.returncode == 0, self._log.read_text()
        assert self._adaptrun.processes() == []
        return result

    def _wait(self, condition):
        self._adaptrun.wait_until(lambda: condition() or self.process.poll() is not None)
        assert condition(), self._log.read_text()


@pytest.fixture
def discovery(adaptrun):
    """Sets the text of the script, and gives the flags for it."""
    adaptrun.python_arguments = ["-c", IMPATIENT]

    def write(text):
        draft = adaptrun.folder / "draft"
        draft.write_text(f"#!/bin/sh\n{text}\n")
        draft.chmod(0o755)
        draft.rename(adaptrun.folder / "my $hosts.sh")
        return "--host-discovery-script", "my $hosts.sh"

    return write


def test_a_job_follows_its_hosts_and_keeps_its_state_when_they_all_change(adaptrun, discovery):
    flags = ["-np", "2", "--min-np", "1", "--max-np", "3", "--slots-per-host", "2"]
    flags += ["--tag-output", "--output-filename", "logs", *discovery("echo localhost:1")]
    job = Watched(adaptrun, *flags, *training(adaptrun))
    job.wait_to_hear("waiting for 2 slots (-np): the discovery script lists 1.")

    discovery("echo localhost")
    job.wait_for_step_of(0, 1)
    discovery("echo localhost:9")
    job.wait_for_step_of(0, 1, 2)
    discovery("echo localhost:1")
    job.wait_for_step_of(0)
    discovery("true")
    job.wait_to_hear("no rank's slot is listed any more")
    job.wait_for_step_of(0)
    discovery("echo 127.0.0.1:1")
    job.wait_for_step_of(3)
    result = job.stop()

    numbers = [int(line.split()[0]) for line in steps(adaptrun)]
    assert numbers == list(range(1, len(numbers) + 1))
    assert job.said("the job now has 3 ranks: workers 0, 1 and 2.") == 1
    assert job.said("adaptrun: lost") == 0
    expected = [f"[{worker}]<stdout>:start {worker} 1\n" for worker in range(4)]
    expected[3] += "[3]<stdout>:end 3\n"
    assert sorted(result.stdout.splitlines()) == sorted("".join(expected).splitlines())
    assert [(adaptrun.folder / f"logs/rank.{n}/stdout").read_text() for n in range(4)] == expected


def test_a_faulty_script_is_reported_once_and_changes_nothing(adaptrun, discovery):
    faults = {
        "echo other; echo no quota $$ >&2; exit 3": "exited with status 3: 'no quota",
        "echo other; echo -oProxyCommand=x": "no list of hosts: line 2: '-oProxyCommand=x' must",
        "yes other": "printed more than 1 MiB",
        "sleep 600 & echo $! >>sleepers; sleep 600": "did not end within 2 s, and was killed",
    }
    runs = adaptrun.folder / "runs"
    flags = discovery("sleep 600 & echo $! >>sleepers; echo localhost:2")
    job = Watched(adaptrun, "-np", "2", "--min-np", "1", *flags, *training(adaptrun))
    job.wait_for_step_of(0, 1)

    for text, complaint in faults.items():
        runs.write_text("")
        discovery(f"echo >>runs; {text}")
        job.wait_to_hear(complaint)
        if "sleep" not in text:
            adaptrun.wait_until(lambda: len(runs.read_text()) >= 3)
        job.wait_for_step_of(0, 1)
    discovery("echo localhost:2")
    job.wait_to_hear("the discovery script works again.")

    sleepers = map(int, (adaptrun.folder / "sleepers").read_text().split())
    assert {one.pid for one in adaptrun.processes()}.isdisjoint(sleepers)
    job.stop()
    assert job.said("adaptrun: ") == len(faults) + 1
    assert all(line.endswith("[0, 1]") for line in steps(adaptrun))


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("./absent.sh", "'./absent.sh' exited with status 127: .*not found"),
        ("echo '<html>'", "printed no list of hosts: line 1: '<html>' must look like"),
        ("echo localhost", r"waited 0 s \(--elastic-timeout\) for 2 slots \(-np\), .* lists 1"),
    ],
)
def test_a_launch_without_a_first_list_starts_nothing(adaptrun, script, complaint):
    flags = ["-np", "2", "--elastic-timeout", "0", "--host-discovery-script", script]

    result = adaptrun.run(*flags, "echo", "started")

    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(complaint, result.stderr.splitlines()[-1])


def test_a_job_below_its_minimum_resumes_with_a_replacement_on_the_same_host(adaptrun):
    command = training(
        adaptrun,
        """
        if (worker, step) == (0, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        """,
        last=5,
    )

    result = adaptrun.run(
        "-np", "2", "--min-np", "2", "--blacklist-cooldown-range", "0.2", "0.2", *command
    )

    assert result.returncode == 0, result.stderr
    assert steps(adaptrun) == ["1 [0, 1]", "2 [0, 1]", "3 [0, 1]", "4 [1, 2]", "5 [1, 2]"]
    assert result.stdout.count("start") == 3
    assert (
        f"adaptrun: lost rank 0 on {HOST}: it was killed by SIGKILL. 1 rank waits for --min-np 2. "
        "The slot is used again in 0.2 s.\n"
    ) in result.stderr


@pytest.mark.parametrize(
    ("flags", "statuses", "last_words"),
    [
        (
            ["--min-np", "2"],
            {7},
            f"lost rank 1 (worker 2) on {HOST}: it exited with status 7. That",
        ),
        (["--min-np", "1", "--reset-limit", "1"], {1, 7}, "--reset-limit allows 1"),
    ],
    ids=["too few", "reset limit"],
)
def test_a_second_failure_may_be_one_too_many(adaptrun, flags, statuses, last_words):
    command = training(adaptrun, "(worker, step) in ((1, 1), (2, 2)) and os._exit(7)")

    result = adaptrun.run("-np", "3", *flags, *command)

    assert result.returncode in statuses
    assert steps(adaptrun) == ["1 [0, 1, 2]", "2 [0, 2]"]
    assert last_words in result.stderr.splitlines()[-1]
    assert adaptrun.processes() == []


def test_a_rank_that_finishes_early_is_neither_replaced_nor_cut_short(adaptrun):
    # Registered before init(), this runs after the rank has hung up on the job.
    prelude = """
        import atexit
        def save():
            while os.path.exists(f"/proc/{pathlib.Path('pid').read_text()}"):
                time.sleep(0.02)
            time.sleep(0.2)
            print("saved")
        atexit.register(save) if rank else pathlib.Path("pid").write_text(str(os.getpid()))
    """
    command = training(adaptrun, "(worker, step) == (1, 2) and sys.exit(0)", 4, prelude)

    result = adaptrun.run("-np", "2", "--min-np", "1", *command)

    assert result.returncode == 0, result.stderr
    assert "saved" in result.stdout
    assert "adaptrun: lost" not in result.stderr


def test_a_script_that_never_starts_is_not_restarted_for_ever(adaptrun):
    flags = ["-np", "1", "--min-np", "1", "--blacklist-cooldown-range", "0", "0"]

    result = adaptrun.run(*flags, "sh", "-c", "echo tried; exit 4")

    assert (result.returncode, result.stdout) == (4, "tried\n" * 3)
    assert result.stderr.endswith("The job has not started, although 3 workers have tried.\n")


def test_hosts_that_cannot_be_reached_are_done_without(adaptrun):
    adaptrun.program("ssh", 'case "$*" in *refusing*) exit 255;; esac; exec sleep 600')
    hosts = "me@refusing,localhost,me@silent"
    flags = ["-np", "2", "--min-np", "1", "-H", hosts, "--start-timeout", "3"]
    job = Watched(adaptrun, *flags, *training(adaptrun))

    job.wait_to_hear("lost worker 0 on me@refusing: ssh to me@refusing exited with status 255")
    job.wait_to_hear("lost worker 2 on me@silent: its host did not answer in 3 s")
    job.wait_for_step_of(1)

    assert ["sleep", "600"] not in [one.info["cmdline"] for one in adaptrun.processes()]
    job.stop()


def test_frozen_workers_are_killed_and_a_frozen_supervisor_holds_nothing_up(adaptrun):
    command = training(
        adaptrun,
        """
        if worker and step == 1:
            subprocess.run(f"sleep 60{worker} &", shell=True, start_new_session=True)
            worker == 2 and os.kill(os.getppid(), signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
        """,
    )
    job = Watched(adaptrun, "-np", "3", "--min-np", "1", "--gloo-timeout-seconds", "2", *command)

    job.wait_to_hear("it was silent for 2 s.", times=2)
    job.wait_for_step_of(0)

    adaptrun.wait_until(
        lambda: ["sleep", "601"] not in [one.info["cmdline"] for one in adaptrun.processes()]
    )
    job.stop()


def test_replacements_leave_no_descriptor_in_the_launcher(adaptrun):
    # Replacements are not even Python, and the twelfth stays.
    wrapper = """
        case $_ADAPTRAIN_RENDEZVOUS in '{"rank": 0,'*) exec "$@";; esac
        while [ ! -e steps ] && [ -e tries ]; do sleep 0.05; done
        echo >>tries
        case $(wc -l <tries) in 2|12) while [ ! -e go ]; do sleep 0.05; done; rm go;; esac
        exit 1
    """
    flags = ["-np", "2", "--min-np", "1", "--blacklist-cooldown-range", "0", "0"]
    flags += ["--output-filename", "logs"]
    job = Watched(adaptrun, *flags, "sh", "-c", wrapper, "sh", *training(adaptrun))
    tries = adaptrun.folder / "tries"
    adaptrun.wait_until(lambda: tries.exists() and len(tries.read_text()) == 2)
    (launcher,) = psutil.Process(job.process.pid).children()
    before = launcher.num_fds()

    (adaptrun.folder / "go").touch()
    adaptrun.wait_until(lambda: len(tries.read_text()) == 12)

    adaptrun.wait_until(lambda: launcher.num_fds() <= before)
    job.stop()
    assert job.said("it exited with status 1") == 11


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=repr)
def test_a_signal_leaves_neither_workers_nor_the_script(adaptrun, number):
    script = "[ -e ready ] || exec echo localhost:2; setsid sleep 600 & touch hanging; sleep 600"
    worker = "setsid sleep 600 & touch ready; sleep 600"
    process = adaptrun.start("-np", "2", "--host-discovery-script", script, "sh", "-c", worker)
    adaptrun.wait_for_files("hanging")

    os.killpg(process.pid, number)

    assert process.wait(60) in (128 + number, -signal.SIGKILL)
    adaptrun.wait_until(lambda: not adaptrun.processes())


def test_run_gives_the_results_of_the_ranks_that_finished_in_their_last_order(tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text("localhost:4")

    def job():
        hvd.init()
        first_rank = hvd.rank()

        @elastic.run
        def train(state):
            while hvd.size() > 2:
                hvd.barrier()
                if first_rank == 0:
                    raise KeyError("bad batch")
                if (hvd.size(), hvd.rank(), hosts.read_text()) == (3, 0, "localhost:4"):
                    hosts.with_name("draft").write_text("localhost:2")
                    hosts.with_name("draft").rename(hosts)
                time.sleep(0.02)
                state.commit()

        train(elastic.ObjectState())
        return first_rank, hvd.rank()

    results = run(job, num_proc=4, min_num_proc=2, host_discovery_script=f"cat {hosts}")

    assert results == [(1, 0), (2, 1)]
