"""Stray connections to each port of a running job are dropped, and change nothing."""

import contextlib
import os
import random
import re
import socket
from pathlib import Path

import psutil

from adaptrain._bootstrap.handshake import Credentials

CHALLENGE_BYTES = 64
CROWD = 120
SHORT_PATIENCE = "from adaptrain._bootstrap import handshake; handshake._PROOF_SECONDS = 2.0"

# A rank listens only while it is being wired, so worker 2 holds that up until the test has been by.
START = f"""
    {SHORT_PATIENCE}
    import asyncio
    import numpy as np
    from adaptrain._bootstrap.mesh import Mesh
    import adaptrain as hvd

    os.environ["ADAPTRAIN_HOSTNAME"] = "aabb"[rank]
    holds_up_wiring = False

    def pause(stage):
        if rank == 2:
            pathlib.Path(stage).touch()
            while os.path.exists(stage):
                time.sleep(0.02)

    async def dial(mesh, adverts, dial=Mesh.dial):
        if holds_up_wiring:
            await asyncio.to_thread(pause, "wiring")
        return await dial(mesh, adverts)

    async def claim(offer, *who, claim=handshake._Offer.claim):
        said = handshake._CLAIM.pack(*who)
        proof = offer.credentials.proof(b"dial", offer.nonces + said)
        connection = await claim(offer, *who)
        with open(f"overheard{{rank}}", "a") as overheard:
            print((offer.nonces[:32] + said + proof).hex(), file=overheard)
        return connection

    Mesh.dial, handshake._Offer.claim = dial, claim

    def step():
        return int(hvd.allreduce(np.full(1 << 16, rank + 1), op=hvd.Sum).sum()) >> 16
"""


def listeners_of(launcher):
    """Of its own processes alone: abstract Unix names, and TCP ports on the loopback."""
    root, found, inodes = psutil.Process(launcher.pid), set(), set()
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            for opened in process.net_connections("tcp"):
                if opened.status == psutil.CONN_LISTEN:
                    found.add(("127.0.0.1", opened.laddr.port))
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    inodes.add(os.readlink(descriptor))
    # psutil does not say whether a Unix socket is listening.
    table = Path("/proc/net/unix").read_text(errors="replace")
    for inode, name in re.findall(r" 00010000 \w+ \w+ +(\d+) @(.*)$", table, re.MULTILINE):
        if f"socket:[{inode}]" in inodes:
            found.add(f"\0{name}")
    return found


def connect(address):
    connection = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    connection.settimeout(30)
    connection.connect(address)
    return connection


def heard_until_dropped(connection):
    heard = b""
    with connection, contextlib.suppress(ConnectionError):
        while piece := connection.recv(1024):
            heard += piece
    return heard


def say(address, words):
    connection = connect(address)
    with contextlib.suppress(ConnectionError):
        connection.sendall(words)
    return heard_until_dropped(connection)


def prove_a_wrong_secret(address):
    name = address[1:] if isinstance(address, str) else "launcher"
    connection, nonce, claim = connect(address), bytes(32), bytes(8)
    connection.sendall(nonce)
    with connection.makefile("rb") as reader:
        challenge = reader.read(CHALLENGE_BYTES)
    proof = Credentials(b"another job", name).proof(b"dial", nonce + challenge[:32] + claim)
    connection.sendall(claim + proof)
    return challenge + heard_until_dropped(connection)


class Strangers:
    def __init__(self, adaptrun, *arguments):
        launch = f"{SHORT_PATIENCE}; from adaptrain.launch import main; main()"
        adaptrun.python_arguments = ["-c", launch]
        self._adaptrun, self._launcher = adaptrun, adaptrun.start(*arguments)
        self._silent = []

    @contextlib.contextmanager
    def visit(self, stage, *, tcp, unix):
        """Tries everything at each listener, and lets the job go on amid a silent crowd."""
        adaptrun = self._adaptrun
        adaptrun.wait_for_files(stage, "overheard1")
        kinds = sorted([True] * unix + [False] * tcp)
        adaptrun.wait_until(
            lambda: sorted(isinstance(one, str) for one in listeners_of(self._launcher)) == kinds
        )
        overheard = "".join(path.read_text() for path in adaptrun.folder.glob("overheard*"))
        replays = [bytes.fromhex(line) for line in overheard.split()]
        assert replays
        rubbish = [random.Random(0).randbytes(100_000), b"\xff" * 80, b"GET / HTTP/1.1\r\n" * 9]
        addresses = listeners_of(self._launcher)
        for address in addresses:
            # The byte that welcomes a rank would follow the challenge.
            for words in (*rubbish, *replays):
                assert len(say(address, words)) <= CHALLENGE_BYTES
            assert len(prove_a_wrong_secret(address)) == CHALLENGE_BYTES
            self._silent += [connect(address) for _ in range(CROWD)]
        yield
        self._silent += [connect(address) for address in addresses for _ in range(3)]
        (adaptrun.folder / stage).unlink()

    def await_being_dropped(self):
        while self._silent:
            assert heard_until_dropped(self._silent.pop()) == b""

    def finish(self):
        result = self._adaptrun.finish(self._launcher)
        assert result.returncode == 0, result.stderr
        self.await_being_dropped()
        return result


def test_strangers_change_nothing_in_a_fixed_job(adaptrun):
    script = adaptrun.script(f"""{START}
    holds_up_wiring = True
    hvd.init()
    first = step()
    pause("training")
    print(hvd.rank(), hvd.size(), first, step())
    """)
    strangers = Strangers(adaptrun, "--gloo", "-np", "3", *script)

    with strangers.visit("wiring", tcp=3, unix=1):
        strangers.await_being_dropped()
    with strangers.visit("training", tcp=1, unix=0):
        pass
    result = strangers.finish()

    assert sorted(result.stdout.splitlines()) == [f"{rank} 3 6 6" for rank in range(3)]
    assert result.stderr == ""


def test_strangers_change_nothing_while_a_job_regroups(adaptrun):
    script = adaptrun.script(f"""{START}
    from adaptrain import elastic

    @elastic.run
    def train(state):
        global holds_up_wiring
        try:
            while len(state.sums) < 3:
                state.sums.append(step())
                state.commit()
                hvd.barrier()
                if rank == 3:
                    os.kill(os.getpid(), signal.SIGKILL)
        except hvd.HorovodInternalError:
            holds_up_wiring = True
            pause("meeting")
            raise

    hvd.init()
    train(state := elastic.ObjectState(sums=[]))
    print(hvd.rank(), hvd.size(), state.sums)
    """)
    strangers = Strangers(adaptrun, "-np", "4", "--min-np", "3", *script)

    with strangers.visit("meeting", tcp=3, unix=2):
        strangers.await_being_dropped()
    with strangers.visit("wiring", tcp=4, unix=3):
        pass
    result = strangers.finish()

    assert sorted(result.stdout.splitlines()) == [f"{rank} 3 [10, 6, 6]" for rank in range(3)]
    assert re.findall(r"lost rank (\d+)", result.stderr) == ["3"]
    assert "Traceback" not in result.stderr
