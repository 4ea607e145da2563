"""Forks the ranks of jobs that lose many, from one process that has imported PyTorch.

`nursery.py serve SOCKET` is that process. `nursery.py stand-in SOCKET FOLDER` is what the launcher
starts in a rank's place: it hands over its environment and output, and ends as the rank does.
"""

import marshal
import os
import signal
import socket
import sys


def stand_in(address, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as nursery:
        nursery.connect(address)
        socket.send_fds(nursery, [marshal.dumps((folder, dict(os.environ)))], [1, 2])
        if status := nursery.recv(1):
            sys.exit(status[0])
    os.kill(os.getpid(), signal.SIGKILL)


def serve(address):
    import gc

    import torch

    import adaptrain.torch  # noqa: F401

    # Every optimizer imports the compiler, and the first graph much more.
    torch.compile(lambda x: x * x, backend="aot_eager")(torch.ones(2, requires_grad=True))
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen(64)
        print("ready", flush=True)
        while True:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    listener.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    live_as_rank(connection)


def live_as_rank(connection):
    import json
    import pickle
    import threading
    import traceback
    from pathlib import Path

    import adaptrain as hvd

    message, outputs, _, _ = socket.recv_fds(connection, 1 << 20, 2)
    for target, output in enumerate(outputs, 1):
        os.dup2(output, target)
    folder, environment = marshal.loads(message)
    os.chdir(folder)
    os.environ.update(environment)
    threading.Thread(target=lambda: (connection.recv(1), os._exit(1)), daemon=True).start()
    worker, status = json.loads(environment["_ADAPTRAIN_RENDEZVOUS"])["rank"], 0
    try:
        function, arguments = pickle.loads(Path("task").read_bytes())
        hvd.init()
        Path(f"result.{worker}").write_bytes(pickle.dumps(function(*arguments)))
        hvd.shutdown()
    except BaseException:
        Path(f"failure.{worker}").write_text(traceback.format_exc())
        status = 1
    connection.send(bytes([status]))
    os._exit(status)


if __name__ == "__main__":
    {"serve": serve, "stand-in": stand_in}[sys.argv[1]](*sys.argv[2:])
