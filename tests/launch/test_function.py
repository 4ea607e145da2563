"""``run``, which Horovod's users call as ``horovod.run``."""

import asyncio
import contextlib
import json
import math
import os
import pickle
import signal
import socket
import struct
import textwrap
import threading

import pytest

import adaptrain as hvd
from adaptrain._bootstrap.background import BackgroundLoop
from adaptrain._bootstrap.exchange import Deadline
from adaptrain.launch import run
from adaptrain.launch._function import task
from adaptrain.launch._function.desk import Desk


def start_script(adaptrun, source):
    """Runs a script that calls run(), in the launcher's place."""
    prelude = "import os, pathlib, socket, time\nfrom adaptrain.launch import run\n"
    (adaptrun.folder / "main.py").write_text(prelude + textwrap.dedent(source))
    adaptrun.python_arguments = ["main.py"]
    return adaptrun.start()


def test_a_closure_gives_its_results_by_rank_even_in_a_notebook(mode, capsys):
    offset = 10

    def train(data, *, scale):
        hvd.init()
        print("hello")
        return hvd.broadcast_object(offset, 0) + scale * hvd.rank(), hvd.mpi_enabled(), data * 2

    async def cell():
        return run(train, [b"ab" * 2**20], {"scale": 3}, np=2, **{f"use_{mode[2:]}": True})

    results = asyncio.run(cell())

    assert results == [(number, mode == "--mpi", b"ab" * 2**21) for number in (10, 13)]
    assert sorted(capsys.readouterr().out.split()) == ["[0]<stdout>:hello", "[1]<stdout>:hello"]


def test_the_first_exception_is_raised_and_not_its_consequences(mode):
    def train():
        hvd.init()
        if hvd.rank() == 1:
            raise KeyError("bad batch")
        hvd.barrier()

    with pytest.raises(RuntimeError, match="Rank 1 raised:\nTraceback") as failure:
        run(train, num_proc=2, use_gloo=mode == "--gloo")

    assert f'File "{__file__}"' in str(failure.value)
    assert 'raise KeyError("bad batch")' in str(failure.value)
    assert repr(failure.value.__cause__) == "KeyError('bad batch')"


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 0 on .* was killed by SIGKILL"),
        (lambda: os._exit(0), "never returned on rank 0"),
        (lambda: threading.Lock(), "result cannot be pickled: .*lock"),
        (lambda: {}[threading.Lock()], "KeyError: <unlocked"),
    ],
    ids=["killed", "left", "odd result", "odd exception"],
)
def test_other_ways_to_fail_are_explained(function, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        run(function, use_gloo=True)


def test_a_missing_executable_is_named():
    with pytest.raises(RuntimeError, match="cannot run '/no/python'"):
        run(print, executable="/no/python", use_gloo=True)


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"func": 3}, TypeError, "must be callable"),
        ({"args": [threading.Lock()]}, TypeError, "cannot be sent to the ranks: .*lock"),
        ({"num_proc": 0}, ValueError, "'0', but must be a whole number"),
        ({"num_proc": 2, "np": 3}, ValueError, "np is 3, but num_proc is 2"),
        ({"num_proc": 3, "hosts": ["me@a", "me@b"]}, ValueError, "slots for 2"),
        ({"hostfile": "/no/such/file"}, ValueError, "No such file"),
        ({"use_gloo": True, "use_mpi": True}, ValueError, "uses no MPI"),
        ({"use_gloo": True, "network_interface": "nope0"}, ValueError, "interfaces nope0"),
        ({"min_np": 1, "min_num_proc": 2}, ValueError, "min_np is 1, but min_num_proc is 2"),
        ({"min_np": 3, "max_np": 2}, ValueError, "--min-np is 3, which is more than --max-np 2"),
        ({"min_np": 1, "cooldown_range": [5]}, ValueError, "must be two numbers"),
        ({"host_discovery_script": "exit 3"}, RuntimeError, "'exit 3' exited with status 3"),
    ],
)
def test_bad_arguments_start_nothing(options, error, complaint):
    with pytest.raises(error, match=complaint):
        run(**{"func": print, **options})


def test_code_from_another_python_is_refused():
    surroundings, pickled = task.pack(lambda: None, (), {})
    older = json.dumps({**json.loads(surroundings), "python": "3.1"}).encode()

    with pytest.raises(RuntimeError, match=r"compiled by Python 3\.1,"):
        task.unpack(older, pickled)


def test_a_scripts_function_runs_on_a_host_that_lacks_the_script(adaptrun, cluster):
    cluster(2, before=f"ssh host1 mount -t tmpfs tmpfs {adaptrun.folder.parent}")
    process = start_script(
        adaptrun,
        """
        import inspect, typing

        class Sight(typing.NamedTuple):
            host: str
            has_script: bool
            code: str

        def look():
            return Sight(socket.gethostname(), os.path.exists(__file__), inspect.getsource(look))

        for sight in run(look, num_proc=2, hosts="host1,host0", use_gloo=True):
            print(sight.host, sight.has_script, sight.code.split()[1], isinstance(sight, Sight))
        """,
    )

    result = adaptrun.finish(process)

    assert result.stdout == "host1 False look(): True\nhost0 True look(): True\n", result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=repr)
def test_ranks_end_with_the_caller(adaptrun, number):
    (adaptrun.folder / "src").mkdir()
    (adaptrun.folder / "src/project.py").write_text(
        "import time\ndef wait():\n    open('ready', 'w').close()\n    time.sleep(600)\n"
    )
    source = "import sys; sys.path.append('src'); import project; run(project.wait, use_gloo=True)"
    process = start_script(adaptrun, source)
    adaptrun.wait_for_files("ready")

    process.send_signal(number)

    assert adaptrun.finish(process).returncode == -number
    adaptrun.wait_until(lambda: not adaptrun.processes())


def test_a_peer_without_the_secret_gets_no_task_and_gives_no_result():
    desk = Desk([b"the task"], size=1)
    result = pickle.dumps("not from a rank")
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(BackgroundLoop(Deadline(math.inf))) as loop,
        socket.create_connection(listener.getsockname(), timeout=60) as stranger,
    ):
        loop.start(desk.serve(listener))
        stranger.sendall(bytes(32 + 40) + struct.pack("!QQ", 0, len(result)) + result)
        heard = b""
        with contextlib.suppress(ConnectionResetError):
            while piece := stranger.recv(4096):
                heard += piece

    assert b"the task" not in heard
    with pytest.raises(RuntimeError, match="never returned on rank 0"):
        desk.results(None)
